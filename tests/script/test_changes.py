"""Compiling, precision and the optimizer in unchanged scripts, in a ranking and under `exec`."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

from attnbench.report.labels import cell_label
from attnbench.results import store
from attnbench.runner import compile_cache
from tests.script.helpers import EXEC, FP32, PLAIN, SCRIPTS, lines_of, losses, rank

pytestmark = pytest.mark.slow

TRACED = "compile=aot_eager"


def by_label(results):
    return {cell_label(cell.config, []).replace("torch.compile (aot_eager)", "traced"): cell for cell in results.cells}


def test_named_rows_are_timed_and_compared_and_one_that_is_another_model_is_wrong():
    rows = ["attention=sdpa", "compile=eager,aot_eager", "sweep.add=[{attention: as_is, compile: eager}]"]
    results = rank([*FP32, "--fault=branch", "--dropout=0.1"], *rows, "train.fused_optimizer=true")
    cells = by_label(results)
    assert {label: cell.status for label, cell in cells.items()} == {
        "as_is": "ok",
        "as_is, fused Adam, no torch.compile": "ok",
        "sdpa, fused Adam, no torch.compile": "ok",
        "sdpa, fused Adam, traced": "wrong",
    }
    assert "It begins in blocks.0.mlp (Mlp)" in cells["sdpa, fused Adam, traced"].reason
    fused = cells["sdpa, fused Adam, no torch.compile"]
    assert 0 < fused.check.against_as_is <= 1
    assert {cell.trials[0].tokens / len(cell.trials[0].step_ms) for cell in cells.values() if cell.trials} == {4 * 32}
    ((where, last_line, call),) = [place.model_dump().values() for place in fused.written_out]
    source = Path(FP32[1]).read_text().splitlines()
    assert ("bqhc,bkhc" in source[int(where.split(":")[1]) - 1], "bhqk,bkhc" in source[last_line - 1]) == (True, True)
    assert call == (
        "F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, "
        "dropout_p=0.1 if self.training else 0.0).transpose(1, 2)"
    )


def test_a_row_that_compiles_beside_others_keeps_its_graph_break(monkeypatch):
    monkeypatch.setattr("attnbench.runner.scripts._CORES_OF_A_START", 0.5)
    monkeypatch.setattr("attnbench.runner.scripts.ScriptLauncher.split", lambda _, turns: [[turn] for turn in turns])
    monkeypatch.setattr("attnbench.runner.schedule.with_retries", lambda turns, width, attempt: attempt(turns, width))
    row = rank([*FP32, "--breaks"], TRACED).cells[1]
    assert (row.status, row.reason) == ("ok", None)
    assert (row.compile.fullgraph, [event.where.partition(":")[0] for event in row.compile.breaks]) == (
        False,
        ["fp32.py"],
    )


def test_a_row_that_only_adds_an_optimizer_runs_the_same_graph():
    cells = rank(FP32, "attention=sdpa", TRACED, "train.fused_optimizer=false,true").cells[1:]
    assert [(cell.status, cell.compile.recompiles) for cell in cells] == [("ok", 0)] * 2


def test_a_length_that_seldom_changes_gets_the_graph_of_the_long_run_at_once_also_under_exec(monkeypatch):
    script = [*FP32, "--short", "30", "27"]
    results = rank(script, "attention=sdpa", TRACED)
    row = store.load("run").cells[1]
    assert (row.status, row.habits.changing_sizes, row.compile.recompiles) == ("ok", [(0, 0, 1)], 0)
    assert results.cells[1].check.against_as_is <= 1
    plain = losses(lines_of(*script, "--steps=18"))
    monkeypatch.setenv("TORCH_LOGS", "recompiles")
    for choice, recompiles in (("run", 0), ("sdpa", 1)):
        command = [*EXEC, choice, TRACED, "--", *script, "--steps=18"]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert done.stderr.count(f"Recompiling function forward in {FP32[1]}") == recompiles
        assert losses(map(str.split, done.stdout.splitlines())) == pytest.approx(plain, abs=1e-5)


@pytest.mark.extended
def test_a_length_that_changes_on_another_rank_alone_is_found():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    row = rank([*torchrun, FP32[1], "--short", "30", "27"], TRACED).cells[1]
    assert (row.status, row.habits.changing_sizes) == ("ok", [(0, 0, 1)])


@pytest.mark.extended
def test_a_script_that_goes_on_to_another_model_is_told_so():
    row = rank([*FP32, "--steps=10", "--folds=1000"], "precision=bf16").cells[1]
    assert (row.status, "gone on to another model" in row.reason) == ("unsupported", True)


@pytest.mark.parametrize("flags", [["--last_rows=3"], ["--steps=12"]])
@pytest.mark.extended
def test_a_smaller_last_batch_or_an_early_end_is_no_sign_that_the_shapes_change(flags):
    as_is, row = rank([*FP32, *flags], TRACED).cells
    assert (as_is.status, row.status, row.habits.changing_sizes) == ("ok", "ok", [])


def test_a_search_compiles_its_likely_rows_side_by_side_and_drops_one_that_builds_on_a_wrong_one(monkeypatch):
    monkeypatch.setattr("attnbench.runner.scripts._CORES_OF_A_START", 0.5)
    monkeypatch.setattr("attnbench.runner.scripts.ScriptLauncher._require_this_machine", with_quick_bf16)
    monkeypatch.setattr("attnbench.runner.search._COMPILE", {"compile": {"mode": "aot_eager"}})
    monkeypatch.setattr("attnbench.runner.search.Search._with_a_fused_optimizer", lambda *_: None)
    monkeypatch.setattr("attnbench.runner.search.Search._backends_for_bf16", lambda *_: iter(["sdpa"]))
    results = rank([*FP32, "--fault=branch", "--dropout=0.1", "--tokens=128"])
    assert "Trying attention, and the next changes beside it" in results.timeline
    added = [cell for cell in results.cells if cell.builds_on]
    assert [(cell.config.compile.enabled, cell.lowers_precision, cell.status) for cell in added] == [
        (True, False, "wrong"),
        (False, True, "ok"),
    ]
    assert "It begins in blocks.0.mlp (Mlp)" in added[0].reason


def with_quick_bf16(launcher, recorded):
    object.__setattr__(recorded, "bf16_is_quicker", True)


@pytest.mark.extended
def test_a_script_that_updates_by_hand_takes_the_changes():
    as_is, changed = rank([*FP32, "--by_hand"], "attention=sdpa", TRACED, "precision=bf16").cells
    assert (as_is.status, changed.status, changed.reason) == ("ok", "ok", None)
    assert (changed.lowers_precision, 0 < changed.check.against_as_is <= 1) == (True, True)
    assert (changed.compile.back_to_eager, as_is.compile) == (None, None)


@pytest.mark.extended
def test_a_script_that_compiles_can_be_timed_without_and_gets_no_row_for_what_it_does():
    arguments = ([*PLAIN, "--compile"], "compile=eager,aot_eager")
    results = rank(*arguments)
    assert {label: bool(cell.compile) for label, cell in by_label(results).items() if cell.status == "ok"} == {
        "as_is": True,
        "as_is, no torch.compile": False,
    }
    assert list(results.done_already.values()) == [TRACED]
    assert rank(*arguments).cells == store.load("run").cells


@pytest.mark.extended
def test_a_search_keeps_its_compiled_code_for_the_next_ranking_and_for_exec(tmp_path, monkeypatch):
    monkeypatch.setattr("attnbench.runner.scripts.ScriptLauncher._require_this_machine", with_quick_bf16)
    results = rank(FP32)
    assert [cell.status for cell in results.cells if cell.lowers_precision][:1] == ["ok"]
    compiled = next(cell for cell in results.cells if cell.compile)
    assert (compiled.status, compiled.compile.fullgraph, compiled.compile.cached) == ("ok", True, False)
    Path("run").rename("first")
    again = rank(FP32, "compile=inductor", f"attention={compiled.config.attention}").cells[1]
    assert (again.compile.cached, again.compile.seconds) == (True, compiled.compile.seconds)
    assert again.compile.warm_seconds < compiled.compile.seconds / 2
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    ours = lines_of(*EXEC, "run", "compile=inductor", "--", *FP32, "--steps=6")
    with zipfile.ZipFile(next(iter(compile_cache.entries()))) as kept:
        assert {x.name for x in (tmp_path / "inductor").rglob("*.so")} == {
            Path(name).name for name in kept.namelist() if name.endswith(".so")
        }
    assert losses(ours) == pytest.approx(losses(lines_of(*FP32, "--steps=6")), abs=1e-5)


def test_exec_changes_the_training_alone_and_its_checkpoints_are_the_scripts_own():
    flags = ["--steps=5", "--tell", "--checkpoint"]
    changed = [*EXEC, "sdpa", TRACED, "precision=bf16", "train.fused_optimizer=true", "--", *FP32, *flags]
    plain = lines_of(*FP32, *flags, "plain.pt")
    kept = torch.load("plain.pt", weights_only=False, pickle_module=_WithoutTheScript)
    plain += lines_of(*changed, "plain.pt")  # each resumes from the other's
    ours = lines_of(*changed, "ours.pt")
    assert b"attnbench" not in Path("ours.pt").read_bytes()
    saved = torch.load("ours.pt", weights_only=False, pickle_module=_WithoutTheScript)
    ours += lines_of(*FP32, *flags, "ours.pt")
    assert [line[2:] for line in ours[:5]] == [["torch.float32", *[str(step >= 2)] * 2] for step in range(5)]
    assert ours[5] == ["evaluated", "False", "False"]
    assert losses(ours) == pytest.approx(losses(plain), rel=2e-3)
    assert saved["optimizer"]["param_groups"] == kept["optimizer"]["param_groups"]
    torch.testing.assert_close(saved["optimizer"]["state"], kept["optimizer"]["state"], atol=1e-3, rtol=0)
    torch.testing.assert_close(saved["weights"], kept["weights"], atol=1e-3, rtol=0)


class _WithoutTheScript:
    """Loads a checkpoint whose modules are of the script's own classes."""

    __name__ = "pickle"

    class Unpickler(__import__("pickle").Unpickler):
        def find_class(self, module, name):
            return torch.nn.Module if module == "__main__" else super().find_class(module, name)


@pytest.mark.parametrize("flag", ["--layers=2", pytest.param("--by_hand", marks=pytest.mark.extended)])
def test_exec_gives_the_losses_of_attention_that_is_written_out(flag):
    script = [*FP32, "--steps=20", flag]
    Path("counting.py").write_text(
        "import atexit, torch\n"
        "from attnbench.attention import register\n"
        "@register('counting', supports={'causal'})\n"
        "def counting(q, k, v, plan):\n"
        "    print('call', q.shape[0])\n"
        "    q, k, v = (x.transpose(1, 2) for x in (q, k, v))\n"
        "    y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=plan.scale)\n"
        "    return y.transpose(1, 2)\n"
    )
    ours = lines_of(*EXEC, "counting", "--plugin", "counting.py", "--", *script)
    assert losses(ours) == pytest.approx(losses(lines_of(*script)), abs=2e-6)
    assert ours[-2] == ["call", "4"]


def test_exec_says_that_a_script_has_ended_before_its_changes_and_blames_nothing_else():
    done = subprocess.run([*EXEC, "sdpa", TRACED, "--", *FP32, "--steps=2"], capture_output=True, text=True, check=True)
    (said,) = [line for line in done.stderr.splitlines() if line.startswith("attnbench exec")]
    assert "within its first two steps" in said


def test_exec_names_its_changes_when_the_script_fails_with_them(tmp_path):
    (script := tmp_path / "penalty.py").write_text(
        "import torch\n"
        "model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.randn(4, requires_grad=True)\n"
        "optimizer = torch.optim.SGD(model.parameters(), 0.1)\n"
        "for _ in range(3):\n"
        "    torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].norm().backward()\n"
        "    optimizer.step()\n"
    )
    done = subprocess.run([*EXEC, "as_is", TRACED, "--", sys.executable, script], capture_output=True, text=True)
    (said,) = [line for line in done.stderr.splitlines() if line.startswith("attnbench exec")]
    assert (done.returncode, "has failed while it ran with torch.compile" in said) == (1, True)


@pytest.mark.extended
def test_exec_goes_on_with_the_next_model_of_a_script():
    lines = lines_of(*EXEC, "as_is", "precision=bf16", "--", *FP32, "--steps=30", "--tell", "--folds=2")
    assert [lines[step][-1] for step in (29, 31, 60)] == ["True", "False", "True"]


@pytest.mark.parametrize("flags", [[], pytest.param(["--compile"], marks=pytest.mark.extended)])
def test_flex_attention_which_traces_itself_is_searched_and_compared(flags):
    script = [sys.executable, str(SCRIPTS / "frozen_flex.py")]
    as_is, naive = rank([*script, "100000", *flags], "attention=naive").cells
    assert (as_is.status, naive.status, naive.notes, naive.check.against_as_is <= 1) == ("ok", "ok", [], True)
    if flags:
        assert lines_of(*EXEC, "naive", "--", *script, "4") == [["trained"]]
