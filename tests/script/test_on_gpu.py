"""Rankings of a script on a GPU, under Inductor."""

import sys

import pytest

from tests.helpers import by_backend
from tests.script.helpers import PLAIN, rank

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

ON_THE_GPU = ["--cuda", "--width=256", "--ctx=1024", "--compile", "--inductor"]
TOKENS = 4 * 1024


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
