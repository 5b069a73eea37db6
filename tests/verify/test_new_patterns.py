"""Backends that claim a cap, sinks, slopes or a mod, and get it wrong in an everyday way."""

from dataclasses import replace

import pytest
import torch

from attnbench.attention import register, registry
from attnbench.attention.backend import UnavailableError
from attnbench.attention.backends.naive import Naive
from attnbench.attention.check.case import WrongError
from attnbench.verify.prepare import prepare_workload
from tests.helpers import workload_of


def every_other_key(b, h, q_idx, kv_idx):
    return (q_idx - kv_idx) % 2 == 0


def nearer_is_better(score, b, h, q_idx, kv_idx):
    return score - (q_idx - kv_idx) * 0.01


KEYS = {
    "softcap": 50.0,
    "sinks": True,
    "alibi": True,
    "prefix": 5,
    "chunk": 16,
    "mask_mod": f"{__file__}:every_other_key",
    "score_mod": f"{__file__}:nearer_is_better",
}


def without_its_gradient(cap):
    return lambda score, *_: score + (cap * torch.tanh(score / cap) - score).detach()


def plainly_causal(plan):
    return replace(plan, mask=torch.ones(plan.width, plan.width, dtype=torch.bool).tril())


FAULTS = {
    "cap left out": ("softcap", lambda plan: replace(plan, softcap=None)),
    "cap of 30": ("softcap", lambda plan: replace(plan, softcap=30.0)),
    "cap without a gradient": ("softcap", lambda plan: replace(plan, softcap=None, score_mod=without_its_gradient(50))),
    "sinks left out": ("sinks", lambda plan: replace(plan, sinks=None)),
    "sinks without a gradient": ("sinks", lambda plan: replace(plan, sinks=plan.sinks.detach())),
    "sinks scaled like scores": ("sinks", lambda plan: replace(plan, sinks=plan.sinks * plan.scale)),
    "slopes left out": ("alibi", lambda plan: replace(plan, alibi_slopes=None)),
    "slopes in reverse": ("alibi", lambda plan: replace(plan, alibi_slopes=plan.alibi_slopes.flip(0))),
    "prefix left out": ("prefix", plainly_causal),
    "chunks left out": ("chunk", plainly_causal),
    "mask_mod left out": ("mask_mod", plainly_causal),
    "score_mod left out": ("score_mod", lambda plan: replace(plan, score_mod=None)),
}
CLAIMS = {"causal", "mask", "softcap", "sinks", "alibi", "score_mod"}


def prepared(key, change, folder, monkeypatch, supports=CLAIMS):
    """A new GPT-2, whose scores are far too small for a cap to show."""
    monkeypatch.setattr(registry, "_registered", {})

    @register("plugin", supports=supports)
    def plugin(q, k, v, plan):
        return Naive().call(q, k, v, change(plainly_causal(plan) if plan.mask is None else plan))

    model = {"name": "gpt2", "layers": 1, "heads": 2, "width": 32, "vocab": 64, key: KEYS[key]}
    data = {"batch_size": 2, "seq_len": 48}
    return prepare_workload(workload_of(folder, model=model, data=data, attention="plugin", plugins=[__file__]))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_wrong(fault, tmp_path, monkeypatch):
    with pytest.raises(WrongError):
        prepared(*FAULTS[fault], tmp_path, monkeypatch)


@pytest.mark.parametrize("key", KEYS)
def test_it_passes_without_the_fault_and_is_refused_without_the_claim(key, tmp_path, monkeypatch):
    check = prepared(key, lambda plan: plan, tmp_path, monkeypatch).check
    assert (0 < check.model <= 1, check.fragile) == (True, [])
    with pytest.raises(UnavailableError, match="does not do"):
        prepared(key, lambda plan: plan, tmp_path, monkeypatch, supports={"causal"})
