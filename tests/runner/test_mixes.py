"""A backend for each kind of call, as written and as `best` finds it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from attnbench.errors import InputError
from attnbench.processes.messages import Failed, Workplace
from attnbench.report.html.page import render
from attnbench.runner import best
from attnbench.runner.machine import Survey
from tests.helpers import cells_of, tiny_run
from tests.results.made_up import planned

BACKENDS = """
import time
from attnbench.attention import register
import torch

def attend(q, k, v, plan, seconds):
    time.sleep(seconds)
    return torch._C._nn.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), plan.mask, is_causal=plan.mask is None, scale=plan.scale
    ).transpose(1, 2)

features = {"causal", "window", "mask"}
register("good_at_windows", supports=features)(lambda q, k, v, plan: attend(q, k, v, plan, 0 if plan.window else 0.02))
register("good_at_the_rest", supports=features)(lambda q, k, v, plan: attend(q, k, v, plan, 0.02 if plan.window else 0))
register("quick_and_wrong", supports=features)(lambda q, k, v, plan: v + 0 * (q + k))
"""
MODEL = """
from torch import nn
from attnbench.attention import Attention, Pattern

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, 96)
        self.near, self.far = Attention(Pattern(causal=True, window=8)), Attention(Pattern(causal=True))

    def forward(self, input_ids, labels):
        q, k, v = self.embedding(input_ids).unflatten(-1, (3, 2, 16)).unbind(2)
        return self.far(q, k, self.near(q, k, v)).square().mean()
"""


@pytest.mark.slow
def test_best_gives_each_kind_its_fastest_right_backend(tmp_path, monkeypatch):
    (tmp_path / "backends.py").write_text(BACKENDS)
    (tmp_path / "model.py").write_text(MODEL)
    whole = Survey.workplace  # only the three plugins are candidates
    monkeypatch.setattr(Survey, "workplace", lambda *x: replace(whole(*x), backends=whole(*x).backends[-3:]))
    backwards = {"default": "good_at_windows", "window": "good_at_the_rest"}
    results = tiny_run(
        tmp_path / "run",
        model={"name": f"{tmp_path}/model.py:Model"},
        plugins=[tmp_path / "backends.py"],
        sweep={"attention": [backwards, "best", {"default": "quick_and_wrong"}]},
    )
    written, found, wrong = results.cells
    assert (written.status, found.status, wrong.status) == ("ok", "ok", "wrong")
    assert (found.mix["causal+window"], found.mix["causal"]) == ("good_at_windows", "good_at_the_rest")
    assert written.profile.attention_by_kind_ms.keys() == {"causal", "causal+window"}
    assert min(written.profile.attention_by_kind_ms.values()) >= 20
    assert "by kind of call" in render([results])


class Answering:
    def __init__(self, answer):
        self.receive, self.has_news, self.close = lambda: answer, lambda: True, lambda: None


@pytest.mark.parametrize(("fused_ms", "chosen"), [(1.0, "large"), (None, "naive")])
def test_best_on_a_gpu_tries_the_crowded_alone_and_the_unfused_last(tmp_path, fused_ms, chosen):
    asked = []

    def answer(job):
        asked.append(job.candidate)
        if job.candidate == "large":
            return Failed("oom", "") if job.in_company else {"causal": fused_ms}
        return {"causal": 9.0 if job.candidate == "naive" else fused_ms and 2 * fused_ms}

    results, workplace = planned({"attention": "best"}), Workplace("cuda:0", backends=("naive", "large", "small"))
    run = SimpleNamespace(results=results, workplace=workplace, capacity=8, stage=print, save=print)
    run.folder, run.start = SimpleNamespace(cache=tmp_path), lambda job, log: Answering(answer(job))
    best.choose_mixes(run, results.cells)
    assert results.cells[0].mix["causal"] == chosen
    assert ("naive" in asked) == (chosen == "naive")


@pytest.mark.parametrize(
    ("mix", "message"),
    [
        ("{window: flex}", "needs a `default`"),
        ("{default: sdpa, windows: flex}", '"windows" is no feature'),
        ("{default: sdpa, window: flexx}", 'Did you mean "flex"'),
        ("{default: best}", "cannot be part of a mix"),
    ],
)
def test_a_bad_mix_says_why(mix, message):
    with pytest.raises(InputError, match=message):
        cells_of("quickstart", f"attention={mix}")
