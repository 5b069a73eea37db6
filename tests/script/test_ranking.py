"""Whole rankings of unchanged scripts."""

import shlex
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from attnbench.errors import InputError
from attnbench.report.advice import next_steps, run_notes
from attnbench.report.flat import records
from attnbench.report.html.page import render
from attnbench.results import store
from attnbench.results.compare import changes
from attnbench.runner.scripts import ScriptLauncher
from tests.helpers import by_backend
from tests.script.helpers import BACKENDS, PLAIN, SCRIPTS, processes_with, rank

pytestmark = pytest.mark.slow


def tokens_a_step(cell):
    return {trial.tokens / len(trial.step_ms) for trial in cell.trials}


def test_by_default_the_backends_that_can_win_are_ranked_and_a_fault_costs_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr("attnbench.runner.search.Search._added", lambda *_: None)  # test_search.py has the later stages
    # On a busy machine the script's own kernels can seem a third quicker than themselves, and then keep a row.
    monkeypatch.setattr("attnbench.runner.first_answer._MARGIN", {"cpu": 1.0})
    flags = ["--two_optimizers", "--accumulate=3", "--checkpoint", "--write=log.txt", f"--daemon={tmp_path}"]
    results = rank([*PLAIN, *flags], f"plugins={BACKENDS}")
    cells = by_backend(results)
    unfused = {"naive", "sdpa_math"}  # at this size they come near enough to keep their rows now and then
    assert all("as long as the script's own" in results.left_out[name] for name in unfused - cells.keys())
    assert results.left_out["sdpa_flash"] == "the script runs those very kernels already"
    (answer,) = results.first_answers.values()
    assert (0 < answer.attention_ms < answer.step_ms, answer.new_shapes) == (True, False)
    assert {name: cell.status for name, cell in cells.items() if name not in unfused} == {
        **dict.fromkeys(["as_is", "takes_no_mask"], "ok"),
        **dict.fromkeys(["wrong_gradient", "wrong_on_real_activations"], "wrong"),
        "dies_in_the_script": "crashed",
    }
    assert "the gradient of k" in cells["wrong_gradient"].reason
    assert "own activations at plain.py" in cells["wrong_on_real_activations"].reason
    assert "SIGSEGV" in cells["dies_in_the_script"].reason
    assert (results.left_out["flash_attn_3"], results.left_out["flex"]) == ("not installed", "it needs CUDA")
    assert cells["as_is"].vs_baseline.verdict == "baseline"
    assert cells["as_is"].kernel_family == "CPU flash"
    for name in ("as_is", "takes_no_mask"):
        assert tokens_a_step(cells[name]) == {3 * 4 * 32}
        assert cells[name].metrics.peak_memory_bytes
        assert cells[name].profile.attention_share
        assert cells[name].metrics.mfu is None
    assert "precision" not in records(results)[0]
    assert (results.switched_off, Path("log.txt").exists()) == ([], False)
    assert not processes_with(str(tmp_path))

    first_step, *_ = next_steps(results)[results.cells[0].group]
    assert shlex.split(first_step.code)[-len(flags) :] == flags
    assert "plain.py" in render([stored := store.load("run")])
    assert len(changes(stored, results, 0.03, 0.02)) == len(cells)
    resumed = rank([*PLAIN, *flags], f"plugins={BACKENDS}")
    assert [cell.trials for cell in resumed.cells] == [cell.trials for cell in results.cells]


@pytest.fixture
def many_cores(monkeypatch):
    """Gives the size of the wave that each timed start was part of."""
    waves, start = [], ScriptLauncher.start
    monkeypatch.setattr(ScriptLauncher, "start", lambda *given: waves.append(given[-1]) or start(*given))
    monkeypatch.setattr("attnbench.runner.scripts._CORES_OF_A_START", 0.5)
    monkeypatch.setattr("attnbench.script.launch.Start.host_bytes", lambda start: 1)
    return waves


def test_rounds_start_together_and_are_timed_in_turn_with_one_whole_graph_for_each_backend(many_cores):
    results = rank([*PLAIN, "--compile", "--evaluate"], "attention=sdpa_flash,naive", min_steps=6, trials=2)
    cells = by_backend(results)
    assert many_cores == [2, 2]
    assert Path("run/logs/script-1.log").read_text().count("the script has started") == 3
    windows = sorted((t.began, t.seconds, t.round, name) for name, cell in cells.items() for t in cell.trials)
    assert [number for _, _, number, _ in windows] == [0, 0, 0, 1, 1, 1]
    assert all(began + seconds <= following[0] for (began, seconds, *_), following in pairwise(windows))
    assert [name for *_, name in windows[:3]] == [name for *_, name in windows[:2:-1]]
    assert {name: cell.kernel_family for name, cell in cells.items()} == {
        "as_is": "CPU flash",
        "sdpa_flash": "CPU flash",
        "naive": None,
    }
    for cell in cells.values():
        assert (cell.status, cell.compile.graph_breaks, tokens_a_step(cell)) == ("ok", 0, {4 * 32})
        assert max(cell.trials[0].step_ms) < 500  # steps that evaluate are left out
        assert [event.reason for event in cell.compile.failed_guards] == ["GLOBAL_STATE changed: grad_mode"]


@pytest.mark.parametrize("is_open", [True, False])
def test_the_last_rounds_load_beside_the_first_and_leave_no_process(is_open, many_cores, monkeypatch, tmp_path):
    monkeypatch.setattr("attnbench.runner.scripts._CORES_OF_A_START", 0.1)
    monkeypatch.setattr("attnbench.results.ranking._is_open", lambda estimate: is_open)
    orders, start = [], ScriptLauncher._start
    monkeypatch.setattr(ScriptLauncher, "_start", lambda *given: orders.append(given[-1]) or start(*given))
    results = rank([*PLAIN, f"--daemon={tmp_path}"], "attention=naive", trials=5)
    assert many_cores == [5] * 5
    # A row's seconds of compiling come from the starts that are timed, so one of those must compile it first.
    assert {each.ahead[0] for each in orders[1:4]} == {cell.id for cell in results.cells}
    assert [len(cell.trials) for cell in results.cells] == [5 if is_open else 3] * 2
    assert not processes_with(str(tmp_path))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("flags", "backend", "status"),
    [
        ([], "dies_in_the_script", "crashed"),
        (["--compile", "--may_break", "--padded"], "takes_no_mask", "ok"),
    ],
)
def test_rounds_that_cannot_start_together_start_one_by_one(flags, backend, status, many_cores, tmp_path):
    results = rank([*PLAIN, *flags, f"--daemon={tmp_path}"], f"attention={backend}", f"plugins={BACKENDS}", trials=2)
    cells = by_backend(results)
    assert (many_cores[:2], max(many_cores[2:], default=1)) == ([2, 2], 1)
    assert (cells[backend].status, cells["as_is"].status, len(cells["as_is"].trials)) == (status, "ok", 2)
    assert not cells["as_is"].compile or cells["as_is"].compile.fullgraph
    assert not processes_with(str(tmp_path))


@pytest.mark.extended
def test_a_backend_that_fails_only_beside_a_sleeping_start_keeps_its_row(many_cores):
    Path("crowded.py").write_text(
        "import os, psutil, torch\n"
        "from attnbench.attention import register\n"
        "@register('needs_room', supports={'causal'})\n"
        "def needs_room(q, k, v, plan):\n"
        "    if keeper := os.environ.get('ATTNBENCH_KEEPER'):\n"
        "        starts = psutil.Process(int(keeper)).parent().children()\n"
        "        if sum('import keep' in str(x.cmdline()) for x in starts) > 1:\n"
        "            raise RuntimeError('CUDNN_STATUS_ALLOC_FAILED')\n"
        "    q, k, v = (x.transpose(1, 2) for x in (q, k, v))\n"
        "    return torch._C._nn.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)\n"
    )
    results = rank(PLAIN, "attention=needs_room", "plugins=crowded.py", trials=2)
    assert "CUDNN_STATUS_ALLOC_FAILED" in Path("run/logs/script-1.log").read_text()
    assert [(cell.status, len(cell.trials)) for cell in results.cells] == [("ok", 2)] * 2


def test_a_graph_that_does_not_follow_the_switch_gets_no_speed(monkeypatch):
    monkeypatch.setattr("random.sample", lambda cells, count: cells)  # as_is comes first
    unguarded = (
        "import torch, runpy, sys; sys.argv[1:] = ['--compile']; compile = torch.compile; "
        "options = {'guard_filter_fn': lambda guards: ['_TARGET' not in x.name for x in guards]}; "
        "torch.compile = lambda f, **named: compile(f, **named, options=options); "
        f"runpy.run_path({PLAIN[1]!r})"
    )
    cells = by_backend(rank([sys.executable, "-c", unguarded], "attention=naive"))
    # A row whose proof fails is timed again in a start of its own, where there is no other graph.
    assert {name: cell.kernel_family for name, cell in cells.items()} == {"as_is": "CPU flash", "naive": None}
    assert "compiled for another backend" in Path("run/logs/script-1.log").read_text()


def test_a_graph_break_is_not_passed_on_to_the_next_row(monkeypatch):
    monkeypatch.setattr("random.sample", lambda cells, count: cells[::-1])  # as_is comes last
    flags = ["--compile", "--may_break", "--padded"]
    cells = by_backend(rank([*PLAIN, *flags], "attention=takes_no_mask", f"plugins={BACKENDS}"))
    broken, whole = cells["takes_no_mask"].compile, cells["as_is"].compile
    assert [event.where.partition(":")[0] for event in broken.breaks] == ["plain.py"]
    assert all(event.where.startswith("plain.py") for event in broken.failed_guards)
    assert (whole.fullgraph, whole.recompiles) == (True, 0)
    log = Path("run/logs/script-1.log").read_text()
    assert (log.count("the script has started"), "Traceback" in log) == (3, False)


def test_steps_and_tokens_are_counted_whatever_the_scripts_habits():
    results = rank([sys.executable, str(SCRIPTS / "habits.py")], "attention=naive", min_steps=20, seconds=0.001)
    for cell in results.cells:
        # The second window of a start would have longer rows, so each row gets a start of its own.
        assert (cell.status, tokens_a_step(cell)) == ("ok", {2 * 32})
        assert [ms > 500 for ms in cell.trials[0].step_ms].count(True) * 10 == len(cell.trials[0].step_ms)
    assert "One step in 10 samples" in " ".join(run_notes(results))


def test_a_compiled_script_whose_shapes_change_gets_no_tokens():
    results = rank([sys.executable, str(SCRIPTS / "habits.py"), "--compile"], "attention=as_is", min_steps=20)
    assert [(cell.status, cell.trials[0].tokens) for cell in results.cells] == [("ok", None)]


@pytest.mark.extended
def test_vars_sweep_the_arguments_and_a_padding_mask_reaches_a_backend_without_masks():
    results = rank(
        [*PLAIN, "--padded", "--ctx={ctx}"], "vars.ctx=16,oops", "attention=takes_no_mask", f"plugins={BACKENDS}"
    )
    cells = {(cell.config.vars["ctx"], cell.config.attention): cell for cell in results.cells}
    assert [cell.status for cell in cells.values()].count("ok") == 2
    assert cells[16, "takes_no_mask"].remarks == ["mask as pattern"]
    assert tokens_a_step(cells[16, "as_is"]) == tokens_a_step(cells[16, "takes_no_mask"]) == {2 * 16 + 2 * 8}
    assert "exited with status 2" in cells["oops", "as_is"].reason


@pytest.mark.parametrize(
    ("command", "tokens"),
    [
        pytest.param([sys.executable, str(SCRIPTS / "with_lightning.py")], 2 * 4 * 24, id="lightning"),
        pytest.param(
            [sys.executable, str(SCRIPTS / "with_transformers.py")],
            4 * 18,
            id="transformers",
        ),
        pytest.param(
            [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", PLAIN[1]],
            2 * 4 * 32,
            id="torchrun",
        ),
    ],
)
def test_other_kinds_of_script(command, tokens, tmp_path):
    every_change = "{attention: naive, compile: aot_eager, precision: bf16}"
    cells = rank([*command, f"--daemon={tmp_path}"], "attention=naive", f"sweep.add=[{every_change}]").cells
    assert [(cell.status, cell.reason) for cell in cells] == [("ok", None)] * 3
    assert [tokens_a_step(cell) for cell in cells[:2]] == [{tokens}] * 2
    assert [0 < cell.check.against_as_is <= 1 for cell in cells[1:]] == [True, True]
    assert (cells[2].lowers_precision, cells[2].compile.back_to_eager) == (True, None)
    assert not processes_with(str(tmp_path))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--fail_at=0", "fails as it is: AssertionError: the data has run out"),
        pytest.param("--steps=5", "ends after 5 steps.*Let it train for longer", marks=pytest.mark.extended),
        ("--no_optimizer", "no optimizer made a step and no weight changed"),
    ],
)
@pytest.mark.extended
def test_a_script_that_cannot_be_ranked_is_told_why(flag, message):
    with pytest.raises(InputError, match=f"{message}(?s:.*)the script has started"):
        rank([*PLAIN, flag], "attention=naive")


def test_a_script_that_hangs_is_killed():
    with pytest.raises(InputError, match=r"in 2 s.*measure.timeout(?s:.*)waiting for data"):
        rank([sys.executable, "-c", "print('waiting for data'); __import__('time').sleep(600)"], timeout=2)
    assert not processes_with("waiting for data")


@pytest.mark.extended
def test_a_script_that_catches_an_error_inside_its_optimizers_step_is_ranked():
    code = """
import contextlib, itertools, torch
weight = torch.nn.Parameter(torch.randn(2, 2, 16, 8))
optimizer = torch.optim.SGD([weight], lr=1e-3)
for step in itertools.count():
    def closure():
        if step in (0, 7):
            raise MemoryError
        torch.nn.functional.scaled_dot_product_attention(weight, weight, weight).sum().backward()
    with contextlib.suppress(MemoryError):
        optimizer.step(closure)
"""
    (cell,) = rank([sys.executable, "-c", code], "attention=as_is", timeout=60).cells
    assert (cell.status, tokens_a_step(cell)) == ("ok", {2 * 16})


def test_under_inductor_each_row_runs_its_own_kernels_and_keeps_its_trace():
    results = rank([*PLAIN, "--compile", "--inductor"], "attention=sdpa_flash", trace=True, timeout=600)
    for cell in results.cells:
        assert (cell.status, cell.compile.graph_breaks, tokens_a_step(cell)) == ("ok", 0, {4 * 32})
        assert cell.kernel_family == "CPU flash"
        assert "Torch-Compiled Region" in Path(f"run/traces/{cell.id}.json").read_text()
