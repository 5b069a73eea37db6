"""The model check for a cell without gradients: each attention call, on the model's own activations."""

from dataclasses import replace

import torch
from torch import Tensor

from attnbench.attention.backend import Backend
from attnbench.attention.check import WrongError
from attnbench.attention.check.values import OUTPUT_FACTOR, epsilon, row_error, times
from attnbench.attention.lengths import Lengths
from attnbench.attention.oracle import Oracle
from attnbench.attention.plan import Plan
from attnbench.attention.problem import Problem
from attnbench.data.batch import Batch
from attnbench.training.subject import Subject


class _Compared(Backend):
    """Its plans hold the backend's plan, and those of the truth and of the plain formula."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.name, self.limits = backend, backend.name, backend.limits
        self.shares: list[float] = []

    def plan(self, problem: Problem, lengths: Lengths) -> Plan:
        plans = [backend.plan(problem, lengths) for backend in (self.backend, Oracle(), Oracle(dtype=None))]
        return replace(plans[0], backend=self, state=plans)

    def bind(self, plan: Plan, bias: Tensor | None, mask: Tensor | None) -> Plan:
        return replace(plan, state=[each.bind(bias, mask) for each in plan.state])

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        own, exact, rounded = plan.state
        output = self.backend.call(q, k, v, own)
        real = exact.state.real[..., None, None]
        q, k, v, result = (plan.order.leave(x) for x in (q, k, v, output))
        truth = exact.backend.call(q.double(), k.double(), v.double(), exact) * real
        plain = rounded.backend.call(q, k, v, rounded) * real
        self.shares.append(
            row_error(result * real, truth) / (OUTPUT_FACTOR * row_error(plain, truth) + epsilon(q.dtype))
        )
        return output


def check_forward(subject: Subject, backend: Backend, batch: Batch) -> float:
    """Return the largest error as a share of its tolerance, or raise WrongError."""
    subject.use(compared := _Compared(backend))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), subject.precision.autocast(subject.device):
        subject.loss(subject.arguments(batch))
    for number, share in enumerate(compared.shares, 1):
        if not share <= 1:
            raise WrongError(
                f"in the model, the output of attention call {number} is off by {times(share)} the tolerance"
            )
    return max(compared.shares)
