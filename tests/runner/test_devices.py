"""Several ranks, as processes on CPU."""

import shlex

import pytest
import torch

from attnbench.fit import checkpoint
from attnbench.report.advice import fit_commands
from attnbench.results.ranking import standings
from attnbench.workers.launchers import Rank, launched_rank
from tests.helpers import cells_of, tiny_fit, tiny_run
from tests.results.made_up import add_trial, planned

DIES = """
import os, signal, torch
from attnbench.attention import register

@register("dies_on_rank_1", supports="causal")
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
    assert launched_rank() is None
    for name, value in {"STEP_NUM_TASKS": 8, "STEP_NUM_NODES": 2, "PROCID": 5, "LOCALID": 1}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert launched_rank() == Rank(5, 8, 1, 4, launcher="slurm")


@pytest.mark.parametrize(
    "command",
    [
        "gpt2",
        "video",
        "t5 data.seq_len=256,512 measure.trials=3",
        "performer",
        "packing",
        "llama model.args.num_hidden_layers=1,2",
        "quickstart 'compile=eager,{mode: inductor, fullgraph: true}' data.tokens_per_batch=8k data.seq_len=1k,2k",
        "quickstart model.preset=small,medium env.CHOICE=1,2 model.window=null,64",
        "gpt2 'compile={mode: inductor, fullgraph: true}' attention=sdpa,flex",
        "cases/nested part=training",
        "cases/neighborhood part=model",
        "cases/performer part=lengths",
        "cases/xformers part=gpt2",
    ],
)
def test_the_fit_command_names_exactly_the_winner(command):
    config, *overrides = shlex.split(command)
    results = planned(config, *overrides)
    results.command = f"attnbench run {command}"
    for winner in results.cells:
        for cell in results.cells:
            cell.trials = []
            add_trial(cell, 1000 if cell is winner else 1)
        assert standings(results.cells, 1)[winner.group].best is winner
        arguments = shlex.split(fit_commands(results)[winner.group])[2:]
        assert [cell.id for cell in cells_of(*arguments, device="cuda")] == [winner.id], arguments


def test_the_fit_command_keeps_a_null_that_undoes_the_files_value(tmp_path):
    (config := tmp_path / "lengths.yaml").write_text(
        "model: gpt2\n"
        "data: {batching: padded, lengths: {distribution: lognormal, median: 300}}\n"
        "sweep: {data.lengths: [{median: 100}, {distribution: uniform, median: null}]}\n"
    )
    test_the_fit_command_names_exactly_the_winner(str(config))
