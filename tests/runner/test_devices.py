"""Several ranks, as processes on CPU."""

import pytest
import torch

from attnbench.fit import checkpoint
from attnbench.processes.launchers import Rank, launched_rank
from tests.helpers import tiny_fit, tiny_run

pytestmark = pytest.mark.slow

DIES = """
import os, signal, torch
from attnbench.attention import register

@register("dies_on_rank_1", supports={"causal"})
def dies(q, k, v, plan):
    if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
"""


@pytest.mark.parametrize("model", ["gpt2", "t5"])
def test_two_ranks_give_the_gradients_of_one_with_twice_the_batch(model, tmp_path):
    def gradients(devices):
        data, train = {"batch_size": 4 // devices, "seq_len": 40}, {"steps": 1, "clip": 0}
        tiny_fit(
            tmp_path / str(devices), model={"name": model, "preset": "tiny"}, data=data, train=train, devices=devices
        )
        states = checkpoint.load(tmp_path / str(devices) / "training/checkpoint.pt")["optimizer"]["state"]
        return {name: state["exp_avg"] * 10 for name, state in states.items()}  # after one step, a tenth of it

    torch.testing.assert_close(gradients(2), gradients(1), rtol=1e-4, atol=1e-6)


def test_a_run_counts_all_ranks_tokens_and_a_dead_rank_is_one_row(tmp_path):
    (tmp_path / "dies.py").write_text(DIES)
    sweep = {
        "devices": [1, 2],
        "add": [{"devices": 2, "attention": "dies_on_rank_1"}, {"devices": 2, "strategy": "fsdp"}],
    }
    one, two, dead, fsdp = tiny_run(tmp_path / "run", plugins=[tmp_path / "dies.py"], sweep=sweep).cells
    assert two.metrics.tokens_per_s == pytest.approx(two.metrics.it_per_s * 2 * 2 * 64)
    assert two.metrics.scaling_efficiency == pytest.approx(two.metrics.tokens_per_s / one.metrics.tokens_per_s / 2)
    assert (dead.status, fsdp.status) == ("crashed", "unsupported")
    assert dead.reason.startswith("on rank 1, the process was killed by SIGSEGV")


@pytest.mark.gpu
def test_fsdp_in_a_run_and_more_devices_than_there_are(tmp_path):
    sweep = {"strategy": ["ddp", "fsdp"], "add": [{"strategy": "ddp", "devices": 64}]}
    cells = tiny_run(tmp_path, device="cuda", sweep=sweep).cells
    assert [cell.status for cell in cells] == ["ok", "ok", "unsupported"], [cell.reason for cell in cells]


def test_only_the_tasks_of_srun_are_ranks(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_NTASKS_PER_NODE", "4")
    assert launched_rank() is None
    for name, value in {"STEP_NUM_TASKS": 8, "STEP_NUM_NODES": 2, "PROCID": 5, "LOCALID": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert launched_rank() == Rank(5, 8, 1, 4, launcher="slurm")
