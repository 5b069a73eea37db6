"""Whole runs, through real child processes."""

import json

import psutil
import pytest
import torch

from attnbench.processes import forked as processes
from attnbench.processes import server
from attnbench.results.store import load
from tests.helpers import FAULTS, QUICK, by_backend, tiny_run

pytestmark = pytest.mark.slow

FAILURES = {
    "swapped_layout": ("wrong", "attends over the heads"),
    "causal_ignored": ("wrong", "the output is off"),
    "scale_dropped": ("wrong", "the output is off"),
    "wrong_on_small_inputs": ("wrong", "in the model, the gradient of blocks"),
    "wrong_late": ("wrong", "on a batch that it has just trained on, the output is off"),
    "last_key_dropped": ("unsupported", "it does not do causal attention"),
    "raises": ("crashed", "RuntimeError: no kernel image [bold]for[/bold] this device (at faults.py:"),
    "raises_in_training": ("crashed", "worn out"),
    "segfaults": ("crashed", "killed by SIGSEGV"),
    "exits": ("crashed", "exited with status 0, after printing: giving up"),
    "runs_out_of_memory": ("oom", "Lower data.batch_size"),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    tiny_run(
        folder,
        plugins=[FAULTS],
        sweep={"attention": ["sdpa", *FAILURES, "flash_attn", "honest", "fails_in_the_profile"]},
    )
    return folder


@pytest.mark.parametrize("name", FAILURES)
def test_a_fault_costs_one_row_and_gets_no_speed(folder, name):
    cells = by_backend(load(folder))
    assert cells[name].status == FAILURES[name][0]
    assert FAILURES[name][1] in cells[name].reason
    assert (cells[name].metrics, cells[name].vs_baseline) == (None, None)
    assert cells["sdpa"].status == cells["honest"].status == "ok"


def test_a_failure_of_the_profile_costs_no_row(folder):
    cell = by_backend(load(folder))["fails_in_the_profile"]
    assert (cell.status, cell.profile.attention_ms, bool(cell.metrics.peak_memory_bytes)) == ("ok", None, True)
    assert "no room for the operator alone" in cell.notes[0]


def test_a_missing_library_gives_its_install_command(folder):
    results = load(folder)
    if "flash-attn" in results.environment.versions:
        pytest.skip("flash-attn is installed")
    cell = by_backend(results)["flash_attn"]
    assert cell.status == "missing"
    source = "git+https://github.com/Dao-AILab/flash-attention" if torch.__version__ >= "2.14" else "flash-attn"
    assert f"pip install {source}" in cell.reason


def test_results_json_has_its_fixed_names(folder):
    raw = json.loads((folder / "results.json").read_text())
    assert raw.keys() >= {"schema_version", "environment", "config", "cells"}
    assert raw["environment"].keys() >= {"versions", "device", "driver", "git_commit"}
    cell = raw["cells"][0]
    assert cell.keys() >= {"id", "group", "status", "reason", "trials", "compile", "kernels", "findings"}
    assert (cell["config"]["attention"], cell["config"]["compile"]["mode"]) == ("sdpa", "eager")
    assert cell["metrics"].keys() >= {"it_per_s", "it_per_s_ci", "tokens_per_s", "step_ms", "peak_memory_bytes", "mfu"}
    assert cell["vs_baseline"].keys() >= {"ratio", "ci", "verdict"}


def test_the_figures_agree_with_each_other(folder):
    cells = by_backend(load(folder))
    metrics = cells["sdpa"].metrics
    assert metrics.tokens_per_s == pytest.approx(metrics.it_per_s * 2 * 64)
    assert metrics.step_ms == pytest.approx(1000 / metrics.it_per_s)
    assert sum(metrics.memory_split_bytes.values()) == metrics.peak_memory_bytes
    assert metrics.memory_split_bytes["optimizer"] == pytest.approx(2 * metrics.memory_split_bytes["weights"], rel=0.01)
    assert 0 < metrics.mfu < 1
    assert (cells["sdpa"].kernel_family, cells["honest"].kernel_family) == ("CPU flash", None)


def test_a_hang_is_a_timeout_and_leaves_no_process(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Whether the check or a slow start meets the limit, the outcome is the same.
    (cell,) = tiny_run("run", plugins=[FAULTS], attention="hangs", measure=QUICK | {"timeout": 4}).cells
    assert (cell.status, cell.reason[:20]) == ("timeout", "no answer within 4 s")
    assert not [p for p in psutil.process_iter(["cmdline"]) if f"child-of-{tmp_path}" in (p.info["cmdline"] or ())]


def test_accumulation_counts_optimizer_steps_and_padding_is_no_token(tmp_path):
    data = {"batch_size": 2, "seq_len": 64, "batching": "padded", "lengths": [64, 16]}
    (cell,) = tiny_run(tmp_path, data=data, train={"accumulate": 3}).cells
    assert cell.metrics.tokens_per_s == pytest.approx(cell.metrics.it_per_s * 3 * 80)


def test_faults_in_windows_and_dropout_get_no_speed(tmp_path):
    model = {"name": "gpt2", "preset": "tiny", "window": 20, "dropout": 0.1}
    sweep = {"attention": ["honest", "window_off_by_one", "dropout_ignored"]}
    cells = tiny_run(tmp_path, model=model, plugins=[FAULTS], sweep=sweep).cells
    assert [(cell.status, bool(cell.metrics)) for cell in cells] == [("ok", True), ("wrong", False), ("wrong", False)]


def test_the_check_meets_the_compiled_code(tmp_path):
    sweep = {"compile": ["eager", "aot_eager"]}
    eager, compiled = tiny_run(tmp_path, plugins=[FAULTS], attention="wrong_when_compiled", sweep=sweep).cells
    assert (eager.status, compiled.status) == ("ok", "wrong")


def test_inductor_does_not_turn_naive_into_sdpa(tmp_path):
    model = {"name": "gpt2", "preset": "tiny", "layers": 1}
    (cell,) = tiny_run(tmp_path, model=model, attention="naive", compile="inductor").cells
    assert (cell.status, cell.kernels) == ("ok", [])
    assert (cell.compile.graph_breaks, cell.compile.recompiles, cell.compile.fullgraph) == (0, 0, True)
    assert cell.trials[0].compiles_in_window == 0


def test_fp16_on_cpu_is_refused_and_not_turned_into_bf16(tmp_path):
    (cell,) = tiny_run(tmp_path, precision="fp16").cells
    assert (cell.status, cell.reason[:32]) == ("unsupported", "Lightning has no 16-mixed on CPU")


TELLS = """
import os, sys
from attnbench.attention import register

@register("tells", supports={"causal"})
def tells(q, k, v, plan):
    spawned = "import work;" in sys.orig_argv[-1]
    raise RuntimeError(f"{os.environ['CHOICE']}, spawned: {spawned}")
"""


def test_a_cell_has_its_env_and_can_be_spawned_as_on_macos(tmp_path, monkeypatch):
    def command(*arguments, forking=processes.python_calling):
        return [
            part.replace("; serve(", f"; import {server.__name__} as server; server.SPAWN = True; serve(")
            for part in forking(*arguments)
        ]

    processes._server_for({})  # the one that other tests share keeps forking
    monkeypatch.setattr(processes, "python_calling", command)
    (tmp_path / "plugin.py").write_text(TELLS)
    (cell,) = tiny_run(tmp_path / "run", plugins=[tmp_path / "plugin.py"], attention="tells", env={"CHOICE": 7}).cells
    assert "RuntimeError: 7, spawned: True" in cell.reason
