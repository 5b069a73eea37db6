"""The second part of the check: the model's gradients, against the same weights in fp32 with plain attention."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, Plan
from attnbench.attention.check.case import WrongError
from attnbench.attention.check.oracle import Oracle
from attnbench.attention.check.tolerance import OUTPUT_FACTOR, epsilon, row_error, times
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem
from attnbench.data.batch import Batch
from attnbench.loop.precision import PRECISIONS
from attnbench.models.fast.loss import plain_loss
from attnbench.workloads.model import ModelWorkload

Gradients = dict[str, Tensor]

_FACTOR = 3
_FP16_SCALES = (2.0**14, 2.0**10, 2.0**5, 1.0)


def gradients(workload: ModelWorkload, pieces: list[tuple[Batch, float]]) -> Gradients:
    """Compute the weights' gradients, as fp32. For fp16, the loss is scaled as far as stays finite."""
    parameters = {name: p for name, p in workload.module.named_parameters() if p.requires_grad}
    for scale in _FP16_SCALES if workload.precision.compute == torch.float16 else (1.0,):
        total: Gradients = {}
        for piece, weight in pieces:
            arguments = workload.arguments(piece)
            with workload.precision.autocast(workload.device):
                loss = workload.loss(arguments)
            (loss * (weight * scale)).backward()
            for name, parameter in parameters.items():
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                total[name] = gradient.float() / scale + total.get(name, 0)
                parameter.grad = None
        if torch.stack([gradient.isfinite().all() for gradient in total.values()]).all():
            break
    return total


def check_model(workload: ModelWorkload, batch: Batch, candidate: Gradients) -> float:
    """Return the largest error as a share of its tolerance, or raise WrongError."""
    eps = epsilon(workload.precision.compute)
    pieces = workload.pieces(batch) or [(batch, 1.0)]
    with torch.compiler.set_stance("force_eager"), plain_loss():
        workload.use(Oracle(dtype=None))
        plain = gradients(workload, pieces)
        with _in_fp32(workload):
            # In an fp32 cell, the plain formula's error would otherwise be zero by definition.
            workload.use(Oracle(torch.float64 if workload.config.precision == "32-true" else torch.float32))
            truth = gradients(workload, pieces)
    size = sum(gradient.numel() for gradient in truth.values())
    typical = math.sqrt(sum(float(gradient.norm()) ** 2 for gradient in truth.values()) / size)
    if not 0 < typical < math.inf:
        raise RuntimeError(f"the check cannot run: with plain attention in fp32, the gradients' RMS is {typical}")
    shares = {}
    for name, true in truth.items():
        floor = eps * (float(true.norm()) + 0.1 * typical * math.sqrt(true.numel()))
        share = float((candidate[name] - true).norm()) / (_FACTOR * float((plain[name] - true).norm()) + floor)
        shares[name] = math.inf if math.isnan(share) else share
    worst = max(shares, key=shares.__getitem__)
    if shares[worst] > 1:
        error = "is not finite" if math.isinf(shares[worst]) else f"is off by {times(shares[worst])} the tolerance"
        raise WrongError(f"in the model, the gradient of {worst} {error}")
    return shares[worst]


@contextmanager
def _in_fp32(workload: ModelWorkload) -> Iterator[None]:
    precision, matmuls = workload.precision, torch.get_float32_matmul_precision()
    workload.precision = PRECISIONS["32-true"]
    workload.module.float()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        workload.precision = precision
        workload.module.to(precision.weights)
        torch.set_float32_matmul_precision(matmuls)


class _Compared(Backend):
    """Its plans hold the backend's plan, and those of the truth and of the plain formula."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.name, self.limits = backend, backend.name, backend.limits
        self.shares: list[float] = []

    def plan(self, problem: Problem, lengths: Lengths) -> Plan:
        plans = [backend.plan(problem, lengths) for backend in (self.backend, Oracle(), Oracle(dtype=None))]
        return replace(plans[0], backend=self, state=plans)

    def bind(self, plan: Plan, operands: dict[str, Any]) -> Plan:
        return replace(plan, state=[each.bind(**operands) for each in plan.state])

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


def check_forward(workload: ModelWorkload, backend: Backend, batch: Batch) -> float:
    """Return the largest error as a share of its tolerance, or raise WrongError."""
    workload.use(compared := _Compared(backend))
    with torch.no_grad(), torch.compiler.set_stance("force_eager"), workload.precision.autocast(workload.device):
        workload.loss(workload.arguments(batch))
    for number, share in enumerate(compared.shares, 1):
        if not share <= 1:
            raise WrongError(
                f"in the model, the output of attention call {number} is off by {times(share)} the tolerance"
            )
    return max(compared.shares)
