"""For a training that differentiates attention twice, as a gradient penalty does.

A kernel's backward pass lies outside autograd. Some then raise an error, and others leave their part out.
"""

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, UnavailableError, attend_in_order
from attnbench.attention.check.case import Case, Inputs
from attnbench.attention.check.oracle import Oracle
from attnbench.attention.check.tolerance import GRADIENT_FACTOR, epsilon, row_error, times
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem


def require_second_derivative(backend: Backend, problem: Problem, lengths: Lengths) -> None:
    """Raise UnavailableError unless the gradients of the backend's gradients are the oracle's, on one row."""
    case = Case(backend, problem, lengths.take(slice(1))).without_dropout()
    inputs, weights = case.random_inputs(), case.random_inputs()
    truth, plain = (_twice(case, Oracle(dtype), dtype, inputs, weights) for dtype in (torch.float64, problem.dtype))
    try:
        results = _twice(case, backend, problem.dtype, inputs, weights)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise _refusal(backend, f"it has none ({str(error).strip().splitlines()[0]})") from None
    for result, true, rounded in zip(results, truth, plain, strict=True):
        share = row_error(result, true) / (GRADIENT_FACTOR * row_error(rounded, true) + epsilon(problem.dtype))
        if not share <= 1:
            raise _refusal(backend, f"its own is off by {times(share)} the tolerance")


def _twice(case: Case, backend: Backend, dtype: torch.dtype, inputs: Inputs, weights: Inputs) -> list[Tensor]:
    """Differentiate a random sum of dq, dk and dv, by q, k, v and the output's gradient."""
    real = [x[..., None, None] for x in (case.real, case.real_keys, case.real_keys, case.real)]
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in (inputs.q, inputs.k, inputs.v, inputs.output_gradient)]
    q, k, v, output_gradient = leaves
    output = attend_in_order(q, k, v, backend.plan(case.problem, case.lengths), **inputs.operands)
    first = torch.autograd.grad(output, (q, k, v), output_gradient * real[0], create_graph=True)
    factors = (weights.q, weights.k, weights.v)
    terms = [(x * factor * mask).sum() for x, factor, mask in zip(first, factors, real, strict=False)]
    total = torch.stack(terms).sum()
    second = torch.autograd.grad(total, leaves, materialize_grads=True)
    return [x * mask for x, mask in zip(second, real, strict=True)]


def _refusal(backend: Backend, why: str) -> UnavailableError:
    reason = f"the training needs attention's second derivative, and {why}. sdpa_math and naive have one"
    return UnavailableError("unsupported", reason, backend=backend.name)
