"""Rankings of a script on a GPU, under Inductor."""

import sys

import pytest

from tests.helpers import by_backend
from tests.script.helpers import EXEC, FP32, PLAIN, SCRIPTS, lines_of, losses, rank

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

ON_THE_GPU = ["--cuda", "--width=256", "--ctx=1024", "--compile", "--inductor"]
TOKENS = 4 * 1024
ALL_CHANGES = ["compile=reduce-overhead", "precision=bf16", "train.fused_optimizer=true"]


def ranked(command, **measure):
    results = rank(command, "device=cuda", "attention=sdpa_flash,sdpa_math", timeout=600, **measure)
    assert [(cell.status, cell.reason) for cell in results.cells] == [("ok", None)] * 3
    assert results.protection in ("view", "guard")
    return by_backend(results)


def test_rounds_start_together_and_each_row_has_its_own_kernels_and_memory():
    cells = ranked([*PLAIN, *ON_THE_GPU], trials=2)
    assert "flash" in cells["sdpa_flash"].kernel_family.lower()
    assert cells["sdpa_math"].kernel_family != cells["sdpa_flash"].kernel_family
    scores = 4 * 2 * 1024 * 1024 * 2  # the bytes that only the math kernel keeps, for each layer
    for flash, math in zip(cells["sdpa_flash"].trials, cells["sdpa_math"].trials, strict=True):
        assert flash.memory.peak_bytes + scores < math.memory.peak_bytes  # in either order
        assert flash.tokens == TOKENS * len(flash.step_ms)


def test_under_cuda_graphs_only_a_rounds_first_row_has_a_memory_figure():
    cells = ranked([*PLAIN, *ON_THE_GPU, "--cuda_graphs"]).values()
    assert all(cell.compile.cuda_graphs for cell in cells)
    assert sum(cell.trials[0].memory is not None for cell in cells) == 1


def test_a_compiled_script_under_torchrun(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=1"]
    # Dynamo cannot trace DistributedDataParallel whole, so the script would fail by itself with fullgraph.
    cells = ranked([*torchrun, PLAIN[1], *ON_THE_GPU, "--may_break", "--write=written.txt"])
    assert "flash" in cells["sdpa_flash"].kernel_family.lower()
    assert not list(tmp_path.glob("written*"))


def changed_row(*flags, changes):
    as_is, row = rank([*FP32, "--cuda", "--tokens=128", *flags], "device=cuda", *changes, timeout=600).cells
    assert (as_is.status, as_is.reason) == ("ok", None)
    return row


def test_all_changes_together_give_the_scripts_gradients():
    row = changed_row("--dropout=0.1", changes=["attention=sdpa_flash", *ALL_CHANGES])
    assert (row.status, row.reason) == ("ok", None)
    assert (row.compile.fullgraph, row.compile.cuda_graphs, "flash" in row.kernel_family.lower()) == (True, True, True)
    assert 0 < row.check.against_as_is <= 1


def test_a_row_after_one_with_cuda_graphs_is_not_charged_with_their_pool():
    command = [*FP32, "--cuda", "--tokens=1024"]
    as_is, _ = rank(command, "device=cuda", "compile=reduce-overhead", trials=2, timeout=600).cells
    assert sum(trial.memory is not None for trial in as_is.trials) == 1


def test_tf32_is_lower_precision():
    row = changed_row(changes=["train.tf32=true"])
    assert (row.status, row.lowers_precision, 0 < row.check.against_as_is <= 1) == ("ok", True, True)


@pytest.mark.parametrize(
    ("fault", "change"),
    [("branch", "compile=inductor"), ("state", "compile=reduce-overhead"), ("cancel", "precision=bf16")],
)
def test_a_row_that_is_another_model_is_wrong(fault, change):
    assert changed_row(f"--fault={fault}", changes=[change]).status == "wrong"


def test_exec_with_all_changes_and_the_plain_script_resume_each_other():
    plain = [*FP32, "--cuda", "--tokens=128", "--steps=10", "--checkpoint"]
    changed = [*EXEC, "sdpa", *ALL_CHANGES, "--", *plain]
    theirs = lines_of(*plain, "plain.pt") + lines_of(*changed, "plain.pt")
    ours = lines_of(*changed, "ours.pt") + lines_of(*plain, "ours.pt")
    assert len(losses(ours)) == 20
    assert losses(ours) == pytest.approx(losses(theirs), rel=2e-3)


@pytest.mark.parametrize("backend", ["sdpa", "sdpa_flash"])
def test_each_replay_of_a_cuda_graph_draws_new_dropout_of_the_scripts_strength(backend):
    plain = [sys.executable, str(SCRIPTS / "one_batch.py"), "cuda"]
    changed = [*EXEC, backend, "compile=reduce-overhead", "precision=bf16", "--", *plain]
    ours, theirs = ([float(x) for x in lines_of(*command)[-1]] for command in (changed, plain))
    assert ours == pytest.approx(theirs, rel=0.05)
