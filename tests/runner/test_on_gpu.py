"""Whole runs in the settings that only a GPU has. Nothing here depends on a speed."""

import pytest

from tests.helpers import tiny_run

pytestmark = pytest.mark.gpu

ON_GPU = {"device": "cuda", "data": {"batch_size": 4, "seq_len": 256}}


def test_each_forced_kernel_is_the_one_that_runs(tmp_path):
    families = {"sdpa_flash": "flash", "sdpa_cudnn": "cuDNN", "sdpa_efficient": "efficient", "sdpa_math": None}
    cells = tiny_run(tmp_path, **ON_GPU, sweep={"attention": list(families)}).cells
    assert {cell.config.attention: cell.kernel_family for cell in cells if cell.status == "ok"} == families


def test_every_precision_with_accumulation(tmp_path):
    sweep = {"precision": ["32-true", "16-mixed", "bf16-true"]}
    cells = tiny_run(tmp_path, **ON_GPU, train={"accumulate": 2}, sweep=sweep).cells
    assert [(cell.status, cell.reason) for cell in cells] == [("ok", None)] * 3
    assert cells[2].metrics.memory_split_bytes["weights"] == cells[0].metrics.memory_split_bytes["weights"] / 2


@pytest.mark.parametrize("accumulate", [1, 2])
def test_cuda_graphs(tmp_path, accumulate):
    (cell,) = tiny_run(tmp_path, **ON_GPU, compile="reduce-overhead", train={"accumulate": accumulate}).cells
    assert (cell.status, cell.reason) == ("ok", None)
    assert cell.kernels
    assert cell.metrics.memory_split_bytes["activations"] > 0
