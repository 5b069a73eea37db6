"""Attention's part of a step: the operator by itself, as the model calls it, times the number of calls.

Inside a compiled model it cannot be told apart, since the compiler fuses across its edges.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, Plan
from attnbench.attention.check.case import Bench, operator
from attnbench.attention.flops import score_pairs
from attnbench.loop import phases
from attnbench.loop.compile import compiled
from attnbench.profiling.trace import clocked, traced
from attnbench.workloads.model import Site, Subject
from attnbench.workloads.operator import differentiate, operator_inputs

_REPEATS = 3
_BATCHES = 9


def _twice(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, plan: Plan, q2: Tensor, k2: Tensor
) -> Tensor:
    """With the same q and k in both calls, a compiler would work out an unfused backend's scores once."""
    plan = plan.bind(bias, mask)
    return plan.backend.call(q2, k2, plan.backend.call(q, k, v, plan), plan)


def _reordering(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, plan: Plan) -> Tensor:
    order = plan.order
    return order.leave(plan.backend.call(order.enter(q), order.enter(k), order.enter(v), plan.bind(bias, mask)))


class AttentionTimer:
    """Compiles when it is made, and holds no memory until it measures."""

    def __init__(self, subject: Subject, backend: Backend) -> None:
        self.subject, self.backend = subject, backend
        config = subject.config
        batches = subject.batches(config.train.seed)
        candidates = [batches[index] for index in range(1 if config.data.batching == "fixed" else _BATCHES)]
        pattern = subject.problems()[0].pattern
        if len(candidates) > 1:
            candidates.sort(key=lambda batch: score_pairs(pattern, batch.lengths))
        # A CUDA graph of its own would copy q, k and v in, which the model's does not.
        settings = config.compile
        if settings.cuda_graphs:
            settings = settings.model_copy(update={"options": settings.options | {"triton.cudagraphs": False}})
        self.terms = [
            (partial(self._stepper, site, compiled(function, settings), twice=function is _twice), weight)
            for site in subject.sites(candidates[len(candidates) // 2])
            for function, weight in _terms(site)
        ]
        for stepper, _ in self.terms:
            stepper()()
        if subject.device.type == "cuda":
            torch.cuda.empty_cache()

    def measure(self) -> tuple[float, float]:
        """Milliseconds in one step: forward, and backward."""
        device, train = self.subject.device, self.subject.config.train
        forward = backward = 0.0
        for stepper, weight in self.terms:
            step = stepper()
            step()
            steps: Any = traced(device, _REPEATS) if device.type == "cuda" else clocked(_REPEATS)
            try:
                while True:
                    next(steps)
                    step()
            except StopIteration as stop:
                times = stop.value.phases_ms if device.type == "cuda" else stop.value
            forward += weight * train.accumulate * times.get("forward", 0.0)
            backward += weight * train.accumulate * times.get("backward", 0.0)
        return max(0.0, forward), max(0.0, backward + forward * train.checkpointing)

    def _stepper(self, site: Site, function: Callable[..., Tensor], *, twice: bool) -> Callable[[], None]:
        subject = self.subject
        bench = Bench(self.backend, site.problem, site.lengths, site.strides)
        arguments, gradient = operator_inputs(bench, reordered=not site.plans_each_call or bool(site.strides))
        if twice:
            others, _ = operator_inputs(bench, reordered=True)
            arguments |= {"q2": others["q"], "k2": others["k"]}

        def step() -> None:
            phases.begin("forward")
            with torch.set_grad_enabled(subject.backward), subject.precision.autocast(subject.device):
                output = function(**arguments)
            if subject.backward:
                phases.begin("backward")
                differentiate(output, arguments, gradient)

        return step


def _terms(site: Site) -> list[tuple[Callable[..., Tensor], int]]:
    if site.plans_each_call:
        return [(_reordering, site.calls)]
    if site.problem.pattern.bias and site.calls > 1:
        # The bias is bound once for all layers. Each further call costs the difference of these two.
        return [(operator, 2 - site.calls), (_twice, site.calls - 1)]
    return [(operator, site.calls)]
