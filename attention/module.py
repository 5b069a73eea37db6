"""The module that models hold in place of a call to some library."""

from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor, nn

from attnbench.attention.backend import Backend
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Pattern
from attnbench.attention.plan import Plan
from attnbench.attention.problem import Problem
from attnbench.attention.registry import get_backend


class Attention(nn.Module):
    """Computes `pattern` over [batch, tokens, heads, head_dim] with whichever backend is in use."""

    def __init__(self, pattern: Pattern, backend: str = "sdpa") -> None:
        super().__init__()
        self.pattern = pattern
        self.backend = get_backend(backend)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        if plan.dropout and not self.training:
            plan = replace(plan, dropout=0.0)
        return plan.backend.call(q, k, v, plan)

    def extra_repr(self) -> str:
        return f"{self.pattern}, backend={self.backend.name}"


def use(model: nn.Module, backend: str) -> None:
    """Switch every Attention module in `model` to the backend of this name."""
    chosen = get_backend(backend)
    modules = [module for module in model.modules() if isinstance(module, Attention)]
    if not modules:
        raise ValueError(f"{type(model).__name__} holds no attnbench.attention.Attention module")
    for module in modules:
        module.backend = chosen


@lru_cache(maxsize=64)
def _require(backend: Backend, problem: Problem) -> None:
    backend.require(problem)


class Planner:
    """Plans for one backend, and again only when the lengths change."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._latest: dict[Problem, tuple[Lengths, Plan]] = {}

    def __call__(self, problem: Problem, lengths: Lengths) -> Plan:
        latest = self._latest.get(problem)
        if latest is None or latest[0] != lengths:
            _require(self.backend, problem)
            # A plan outlives its forward pass, so it must not be made of inference tensors.
            with torch.inference_mode(False):
                latest = self._latest[problem] = (lengths, self.backend.plan(problem, lengths))
        return latest[1]
