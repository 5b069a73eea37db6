"""Every generated fault that changes training is found. `FAULTS=336` tries them all."""

import os
import random
from itertools import islice

import pytest
import torch

from attnbench.attention import register, registry
from attnbench.attention.check.case import WrongError
from attnbench.verify.calls import CheckAfterWindow
from attnbench.verify.model_check import gradients
from attnbench.verify.prepare import prepare_workload
from tests.helpers import workload_of
from tests.verify.generated_faults import FAULTS, LAYERS, LEFT_OUT, LONG, Faulty

STEPS = 24
SAMPLE = random.Random(0).sample(FAULTS, int(os.environ.get("FAULTS", "20")))


def workload_with(function, keys, folder, monkeypatch):
    """With a backend that has no history, as in a new process."""
    monkeypatch.setattr(registry, "_registered", {})
    register("generated", supports={"causal", "packed", "dropout", "softcap", "sinks", "alibi", "chunk"})(function)
    model = {"name": "gpt2", "layers": LAYERS, "heads": 2, "width": 32, "vocab": 64} | keys
    # One document in about sixty is long, so most batches have none.
    data = {
        "batch_size": 2,
        "seq_len": 64,
        "batching": "packed",
        "lengths": [*range(5, 34), *range(34, 5, -1), LONG + 2],
    }
    return workload_of(folder, model=model, data=data, attention="generated", plugins=[__file__])


def train(workload):
    workload.open_batches(0)()
    return [gradients(workload, [(batch, 1.0)]) for batch in islice(workload.feed, STEPS)]


def outcome(fault, keys, folder, monkeypatch):
    try:
        if prepare_workload(workload_with(Faulty(*fault), keys, folder, monkeypatch)).check.fragile:
            return "fragile", None
        workload = workload_with(Faulty(*fault), keys, folder, monkeypatch)
        check = CheckAfterWindow(workload, first=True)
        check.warm_up()
        steps = train(workload)
        check.run()
    except WrongError:
        return "wrong", None
    return "ok", steps


@pytest.mark.slow
@pytest.mark.parametrize("fault", SAMPLE, ids=", ".join)
def test_a_fault_is_found_or_changes_nothing(fault, tmp_path, monkeypatch, record_property):
    keys = {"dropout": 0.1 if fault[2] == "under dropout" else 0.0} | LEFT_OUT.get(fault[0].split()[0], {})
    status, steps = outcome(fault, keys, tmp_path, monkeypatch)
    record_property("status", status)
    if status == "ok":
        honest = train(workload_with(Faulty(), keys, tmp_path, monkeypatch))
        torch.testing.assert_close(steps, honest, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("keys", [{}, {"dropout": 0.1}, *LEFT_OUT.values()], ids=str)
def test_their_honest_twin_passes(keys, tmp_path, monkeypatch):
    assert outcome((), keys, tmp_path, monkeypatch)[0] == "ok"
