"""Each attention call against the oracle, on the very tensors that the model hands it."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from attnbench.attention.backend import Backend, Plan, attend
from attnbench.attention.check.case import DK, DQ, DV, OUTPUT, WrongError
from attnbench.attention.check.oracle import Oracle
from attnbench.attention.check.tolerance import GRADIENT_FACTOR, OUTPUT_FACTOR, epsilon, row_error, times
from attnbench.attention.intercept.gradients import in_a_backward_pass
from attnbench.attention.intercept.mask_reading import HIDDEN
from attnbench.attention.layout.order import Order
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem


def sees_a_key(plan: Plan) -> Tensor | None:
    """[rows, queries, heads, 1], where there is an additive mask. With padding on the left, it hides all keys of some.

    A finite number does not really hide them, and kernels differ in what they make of such a query. Nothing reads it.
    """
    if plan.pattern.bias not in ("constant", "dense") or plan.bias is None:
        return None
    return (plan.bias > HIDDEN).any(-1).transpose(1, 2)[..., None]


class Watching(Backend):
    """Passes each call on to a backend, and notes whether the loss's gradient reaches it."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.name, self.limits = backend, backend.name, backend.limits
        self.may_get_patterns = backend.may_get_patterns
        self.reached: list[Tensor | None] = []  # for each call that has a backward pass

    def require(self, problem: Problem) -> None:
        self.backend.require(problem)

    def builds_dense_mask(self, problem: Problem) -> bool:
        return self.backend.builds_dense_mask(problem)

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        return self.backend.order(problem, lengths)

    def plan(self, problem: Problem, lengths: Lengths) -> Plan:
        plan = self.backend.plan(problem, lengths)
        return replace(plan, backend=self, state=[plan])

    def bind(self, plan: Plan, operands: dict[str, Any]) -> Plan:
        return replace(plan, state=[plan.state[0].bind(**operands), *plan.state[1:], operands])

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        output = plan.state[0].backend.call(q, k, v, plan.state[0])
        # Checkpointing repeats a call in the backward pass, and no gradient comes for that one.
        if output.requires_grad and not in_a_backward_pass():
            number = len(self.reached)
            self.reached.append(None)
            output.register_hook(lambda gradient: self.reached.__setitem__(number, gradient.any()))
        return output  # type: ignore[no-any-return]


class Compared(Watching):
    """Compares each call's results with the oracle's. Its plans hold the backend's, the truth's and the formula's."""

    def __init__(self, backend: Backend, *, with_gradients: bool = True) -> None:
        """Gradients can only be told apart where a single backward pass goes through each call."""
        super().__init__(backend)
        self.with_gradients = with_gradients
        self.calls = 0
        self.shares: dict[tuple[str, int], float] = {}

    def plan(self, problem: Problem, lengths: Lengths) -> Plan:
        problem = replace(problem, pattern=replace(problem.pattern, dropout=0.0))
        plan = super().plan(problem, lengths)
        oracles = (Oracle(), Oracle(dtype=None), Oracle(hold_normaliser=True))
        return replace(plan, state=[*plan.state, [oracle.plan(problem, lengths) for oracle in oracles]])

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        own, oracles, *bound = plan.state
        if in_a_backward_pass():
            return own.backend.call(q, k, v, own)  # type: ignore[no-any-return]
        self.calls += 1
        number, operands = self.calls, tree_map_only(Tensor, Tensor.detach, bound[0] if bound else {})
        # Views of their own, so that the gradients that arrive there are this call's alone.
        q, k, v = inputs = [x.view_as(x) for x in (q, k, v)]
        given = [order.leave(x.detach()).clone() for order, x in zip(own.orders, inputs, strict=True)]
        output: Tensor = own.backend.call(q, k, v, own)
        output = output.view_as(output)  # or a hook of the backend's would change the oracle's gradient too
        real = [x[..., None, None] for x in (oracles[0].state.real, *[oracles[0].state.real_keys] * 2)]
        if (seeing := sees_a_key(oracles[0].bind(**operands))) is not None:
            real[0] = real[0] & seeing
            if output.requires_grad:
                output.register_hook(lambda gradient: gradient * own.order.enter(real[0]))

        def results(oracle: Plan, gradient: Tensor | None = None) -> list[Tensor]:
            with torch.enable_grad() if gradient is not None else torch.no_grad():
                leaves = [x.to(oracle.backend.dtype or x.dtype).detach().requires_grad_() for x in given]  # type: ignore[attr-defined]
                result = attend(*leaves, oracle, **operands) * real[0]  # type: ignore[call-arg]
                return [result] if gradient is None else list(torch.autograd.grad(result, leaves, gradient.to(result)))

        (truth,), (plain,) = results(oracles[0]), results(oracles[1])
        self._note(OUTPUT, number, own.order.leave(output.detach()) * real[0], truth, plain, truth, q.dtype)

        def expect(gradient: Tensor) -> None:
            by_oracle = [results(oracle, own.order.leave(gradient)) for oracle in oracles]
            for name, x, order, mask, *expected in zip((DQ, DK, DV), inputs, own.orders, real, *by_oracle, strict=True):
                if x.requires_grad:
                    self.shares[name, number] = math.inf if expected[0].any() else 0.0  # until it arrives

                    def arrived(found: Tensor, name: str = name, at: Any = (order, mask, expected)) -> None:
                        self._note(name, number, at[0].leave(found) * at[1], *at[2], q.dtype)  # type: ignore[call-arg]

                    x.register_hook(arrived)

        if output.requires_grad and self.with_gradients:
            output.register_hook(expect)
        return output

    def _note(
        self, name: str, number: int, result: Tensor, truth: Tensor, plain: Tensor, terms: Tensor, dtype: torch.dtype
    ) -> None:
        # A gradient can be tiny, so all is taken relative to its largest value.
        unit = terms.abs().max().clamp(min=1e-300)
        error, plain_error = (row_error(x.double() / unit, truth / unit, terms / unit) for x in (result, plain))
        factor = OUTPUT_FACTOR if name == OUTPUT else GRADIENT_FACTOR
        self.shares[name, number] = error / (factor * plain_error + epsilon(dtype))

    def largest_share(self) -> float:
        """Return the largest error so far as a share of its tolerance, or raise WrongError."""
        for (name, number), share in self.shares.items():
            if not share <= 1:
                error = (
                    f"is off by {times(share)} the tolerance" if math.isfinite(share) else "is missing or not finite"
                )
                raise WrongError(f"{name} of attention call {number} {error}")
        return max(self.shares.values())
