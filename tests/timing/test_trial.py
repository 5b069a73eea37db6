"""Timing and profiling need only a workload's steps, its attention calls and its tokens."""

import gc
from statistics import median

import pytest
import torch

from attnbench.attention.backend import attend
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import Call, Problem
from attnbench.config.schema import MeasureSettings
from attnbench.processes.messages import Task, TrialJob, Workplace
from attnbench.timing.trial import time_workload
from attnbench.workloads.base import Work, Workload
from tests.helpers import CPU, cells_of, workload_of


class Bare(Workload):
    """No model, no batches, no optimizer and no FLOPs."""

    call = Call(Problem(Pattern(causal=True), 2, 2, 16, 16), Lengths.fixed(2, 32), count=3)

    def run(self, steps):
        plan, self.made = self.backend.plan(self.call.problem, self.call.lengths), 0
        for _ in steps:
            x = torch.randn(2, 32, 2, 16, requires_grad=True)
            for _ in range(3):
                x = attend(x, x, x, plan)
            x.sum().backward()
            self.made += 1

    def attention_calls(self):
        return [self.call]

    def work(self, steps):
        return Work(tokens=60 * steps, slots=64 * steps)


class Listener(list):
    send = list.append

    def recv(self):
        """Every gate is open."""


def test_a_workload_of_steps_calls_and_tokens_is_timed_and_profiled(monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)  # it is meant for a process that ends with its trial
    (cell,) = cells_of({"model": "gpt2"})
    workload, said = Bare(cell.config, CPU), Listener()
    measure = MeasureSettings(seconds=0.001, min_steps=4)
    time_workload(
        workload, TrialJob(Task.TRIAL, Workplace("cpu"), "id", cell.config, None, measure, 0, True, None), said
    )
    *_, timed, profiled = said
    trial = timed.trial
    steps = len(trial.step_ms)
    assert 4 <= steps < workload.made
    assert (trial.tokens, trial.slots, trial.flops, trial.loss) == (60 * steps, 64 * steps, None, None)
    assert (profiled.family, profiled.profile.fallback) == ("CPU flash", None)
    assert profiled.profile.attention_ms is not None
    assert profiled.profile.phases_ms.keys() == {"forward"}
    assert profiled.memory.peak_bytes >= 2 * 32 * 2 * 16 * 4


def test_a_window_in_which_a_library_compiled_is_timed_again(monkeypatch):
    class Late(Bare):
        windows = 0

        def open_batches(self, seed):
            return lambda: setattr(self, "windows", self.windows + (seed == 0))

    monkeypatch.setattr(gc, "freeze", lambda: None)
    (cell,) = cells_of({"model": "gpt2"})
    workload, said, counts = Late(cell.config, CPU), Listener(), iter([0, 1])
    workload.backend.compilations = lambda: next(counts, 1) if workload.windows else 0
    measure = MeasureSettings(seconds=0.001, min_steps=4)
    time_workload(
        workload, TrialJob(Task.TRIAL, Workplace("cpu"), "id", cell.config, None, measure, 0, False, None), said
    )
    assert (workload.windows, said[-1].trial.compiles_in_window) == (2, 0)


PAYS_FOR_SHAPES = """
import functools, time, torch
first_use = functools.cache(lambda shape: time.sleep(0.04))
class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
    def forward(self, x, sized):
        first_use(sized.shape)
        time.sleep(0.005)
        x = super().forward(x)
        return torch.nn.functional.scaled_dot_product_attention(x, x, x).square().mean()
def batches(batch_size, shapes):
    while True:
        yield {"x": torch.randn(batch_size, 2, 8, 8), "sized": torch.empty(batch_size, 0, torch.randint(shapes, ()))}
"""


@pytest.mark.parametrize("shapes", [100, 10**9])
def test_an_own_model_pays_for_a_new_shape_only_where_shapes_never_repeat(shapes, tmp_path, monkeypatch):
    monkeypatch.setattr(gc, "freeze", lambda: None)
    (file := tmp_path / "pays.py").write_text(PAYS_FOR_SHAPES)
    data = {"name": f"{file}:batches", "batch_size": 2, "args": {"shapes": shapes}}
    workload, said = workload_of(tmp_path, model=f"{file}:Model", data=data), Listener()
    measure = MeasureSettings(seconds=0.001, min_steps=10)
    job = TrialJob(Task.TRIAL, Workplace("cpu"), "id", workload.config, None, measure, 0, False, None)
    time_workload(workload, job, said)
    trial = said[-1].trial
    if shapes == 100:
        assert median(trial.step_ms) < 25
        assert (trial.shape_cost_ms, trial.shapes) == pytest.approx((40, 100), rel=0.4)
    else:
        assert (median(trial.step_ms) > 45, trial.shape_cost_ms) == (True, None)
