"""What only shows with several ranks, or under their precision settings."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import FullyShardedDataParallel

from attnbench.errors import InputError
from attnbench.fit import roll_call
from attnbench.fit.roll_call import RollCall, is_told_to_train
from attnbench.loop.strategies import fsdp_precision
from attnbench.models.performer import Favor
from tests.helpers import tiny_run, workload_of
from tests.workloads.test_hf import hf

SPARE = """
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.spare = torch.nn.Embedding(256, 48), torch.nn.Linear(4, 4)

    def forward(self, input_ids, labels):
        return torch.nn.functional.scaled_dot_product_attention(*self.used(input_ids)[:, None].chunk(3, -1)).mean()
"""


@pytest.mark.parametrize("trains", [False, True])
def test_the_other_ranks_hear_what_the_first_decides(trains, tmp_path):
    (tmp_path / ".ranks").mkdir()
    (tmp_path / ".ranks/1-killed-in-an-earlier-launch.question").touch()
    with ThreadPoolExecutor() as pool:
        with RollCall(tmp_path, 3) as others:
            if trains:
                others.start_training()
            told = [pool.submit(is_told_to_train, tmp_path, index) for index in (1, 2)]
        assert [each.result() for each in told] == [trains] * 2
    assert not list(tmp_path.iterdir())


def test_a_rank_does_not_wait_for_a_first_one_that_is_gone(tmp_path, monkeypatch):
    monkeypatch.setattr(roll_call, "_PATIENCE_SECONDS", 0.2)
    with pytest.raises(InputError, match="hears nothing from rank 0"):
        is_told_to_train(tmp_path, 1)


@pytest.mark.slow
@pytest.mark.extended
def test_torchrun_ends_when_the_cell_is_refused(tmp_path, record_property):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    fit = ["-m", "attnbench", "fit", "quickstart", "device=cpu", "attention=natten", "--out", tmp_path / "run"]
    start = time.monotonic()
    done = subprocess.run([*torchrun, *fit], capture_output=True, text=True, timeout=200)
    record_property("seconds", time.monotonic() - start)
    assert (done.returncode, "natten cannot run this" in done.stdout) == (1, True)


def frequencies(workload):
    return workload.module.model.rotary_emb.inv_freq


def test_fsdps_precision_leaves_rotary_frequencies_alone(tmp_path):
    workload = workload_of(tmp_path, model=hf("llama"), data={"batch_size": 1, "seq_len": 8})
    exact = frequencies(workload).clone()
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        precision = fsdp_precision("bf16-mixed")
        wrapped = FullyShardedDataParallel(workload.module, mixed_precision=precision, device_id=torch.device("cpu"))
        assert wrapped(**workload.arguments(workload.batches(0)[0])).logits.dtype == torch.bfloat16
    finally:
        distributed.destroy_process_group()
    torch.testing.assert_close(frequencies(workload), exact, rtol=0, atol=0)


def test_so_does_training_in_bf16(tmp_path):
    workload = workload_of(tmp_path, model=hf("llama"), data={"batch_size": 1, "seq_len": 8}, precision="bf16-true")
    workload.open_batches(0)()
    workload.run(iter([None]))
    assert (workload.module.lm_head.weight.dtype, frequencies(workload).dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.slow
def test_a_model_with_unused_weights_trains_under_ddp(tmp_path):
    (tmp_path / "spare.py").write_text(SPARE)
    (cell,) = tiny_run(tmp_path / "run", model=f"{tmp_path}/spare.py:Model", devices=2).cells
    assert (cell.status, cell.reason) == ("ok", None)


def test_ranks_with_seeds_of_their_own_redraw_the_same_features(tmp_path):
    def redrawn(rank):
        model = workload_of(tmp_path, model={"name": "performer", "preset": "tiny"}, attention="naive").module
        torch.manual_seed(rank)
        model.before_step(1000)
        return [list(module.buffers()) for module in model.modules() if isinstance(module, Favor)]

    torch.testing.assert_close(redrawn(0), redrawn(1), rtol=0, atol=0)
