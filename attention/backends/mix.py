"""A backend for each kind of call."""

from copy import copy
from typing import Any, Self

from torch import Tensor

from attnbench.attention.backend import Backend, Limits, Plan
from attnbench.attention.catalog import DEFAULT, checked_options, name_of
from attnbench.attention.layout.order import Order
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem


class Mix(Backend):
    """A call goes to the backend of the first key whose features it has. That one's plan then serves it alone."""

    summary = "a backend for each kind of call"

    def __init__(self, members: dict[str, Backend]) -> None:
        self.members = members
        self.name, backends = name_of(self.choice), members.values()
        devices = {device for backend in backends for device in backend.limits.supports}
        self.limits = Limits({x: {f for each in backends for f in each.limits.supports.get(x, ())} for x in devices})
        self.options = {name: option for backend in backends for name, option in backend.options.items()}
        if all(backend.kernels is not None for backend in backends):
            self.kernels = tuple(family for backend in backends for family in backend.kernels or ())
        self.tunes_itself = any(backend.tunes_itself for backend in backends)
        self.takes_block_masks = all(backend.takes_block_masks for backend in backends)

    @property
    def choice(self) -> dict[str, str]:
        return {key: backend.name for key, backend in self.members.items()}

    def key_for(self, problem: Problem) -> str:
        return next((key for key in self.members if set(key.split("+")) <= problem.features), DEFAULT)

    def _member_for(self, problem: Problem) -> Backend:
        member = copy(self.members[self.key_for(problem)])
        member.under_cuda_graphs, member.under_max_autotune = self.under_cuda_graphs, self.under_max_autotune
        return member

    def with_options(self, **chosen: Any) -> Self:
        """Each member gets the options that it knows."""
        checked_options(self.name, self.options, chosen)
        members = {}
        for key, backend in self.members.items():
            members[key] = backend.with_options(**{name: x for name, x in chosen.items() if name in backend.options})
        return type(self)(members)

    def load(self) -> None:
        for backend in self.members.values():
            backend.load()

    def compilations(self) -> int:
        return sum(backend.compilations() for backend in self.members.values())

    def require(self, problem: Problem) -> None:
        self._member_for(problem).require(problem)

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        return self._member_for(problem).order(problem, lengths)

    def plan(self, problem: Problem, lengths: Lengths) -> Plan:
        return self._member_for(problem).plan(problem, lengths)

    def builds_dense_mask(self, problem: Problem) -> bool:
        return self._member_for(problem).builds_dense_mask(problem)

    def wants_pattern(self, problem: Problem) -> bool:
        # With the tensor it would be a call of another kind, and miss its key.
        return self.key_for(problem) != DEFAULT or super().wants_pattern(problem)

    def slow_paths(self, problem: Problem) -> list[str]:
        return self._member_for(problem).slow_paths(problem)

    def call_to_write(self, problem: Problem) -> str:
        return self._member_for(problem).call_to_write(problem)

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        return plan.backend.call(q, k, v, plan)
