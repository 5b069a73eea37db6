"""Output and gradients against float64, within a multiple of the plain formula's own rounding error."""

import torch
from torch import Tensor

from attnbench.attention.check.case import OUTPUT, Case, Inputs, WrongError
from attnbench.attention.check.oracle import Oracle
from attnbench.attention.lengths import Lengths

OUTPUT_FACTOR = 3
_GRADIENT_FACTOR = 5


def epsilon(dtype: torch.dtype) -> float:
    if dtype != torch.float32:
        return torch.finfo(dtype).eps
    # TF32 has the mantissa of fp16. True fp32 needs room for sums taken in another order.
    return 1e-5 if torch.get_float32_matmul_precision() == "highest" else torch.finfo(torch.float16).eps


def row_error(result: Tensor, truth: Tensor) -> float:
    return _worst(_distances(result, truth), truth.norm(dim=-1))


def _distances(result: Tensor, truth: Tensor) -> Tensor:
    return (result.double() - truth).norm(dim=-1)  # type: ignore[no-any-return]


def _worst(errors: Tensor, sizes: Tensor) -> float:
    """The worst row's error, relative to that row's size plus the size of a typical one."""
    # Rows that are zero by construction (padding, a lone key's dq) say nothing about the typical size.
    sized = sizes[sizes > 1e-12]
    typical = sized.square().mean().sqrt() if len(sized) else 1.0
    return float((errors / (sizes + typical)).max())


def _compared(case: Case, inputs: Inputs, results: dict[str, Tensor], rows: slice) -> dict[str, Tensor]:
    """Give each token and head of these rows its error, the plain formula's error, and its size."""
    truth, plain = case.oracle(inputs, rows), case.oracle(inputs, rows, case.problem.dtype)
    # Where two terms cancel, rounding errors have the size of the terms.
    terms = case.oracle(inputs, rows, hold_normaliser=True) if case.problem.gradients_cancel else {}
    found = {}
    for name, true in truth.items():
        sizes = true.norm(dim=-1)
        if terms:
            sizes = sizes.maximum(terms[name].norm(dim=-1))
        found[name] = torch.stack([_distances(results[name][rows], true), _distances(plain[name], true), sizes])
    return found


def check_values(case: Case) -> float:
    inputs = case.random_inputs()
    results = case.candidate(inputs)
    parts = [_compared(case, inputs, results, rows) for rows in case.parts]
    worst = 0.0
    for name, result in results.items():
        errors, plain_errors, sizes = torch.cat([part[name] for part in parts], dim=1)
        factor = OUTPUT_FACTOR if name == OUTPUT else _GRADIENT_FACTOR
        share = _worst(errors, sizes) / (factor * _worst(plain_errors, sizes) + epsilon(case.problem.dtype))
        if not share <= 1:  # a NaN tolerance is no pass
            raise WrongError(f"{name} is off by {times(share)} the tolerance{_cause(case, inputs, name, result)}")
        worst = max(worst, share)
    return worst


def times(share: float) -> str:
    return f"{share:.1f}×" if share < 10 else f"{share:,.0f}×"


def _cause(case: Case, inputs: Inputs, name: str, result: Tensor) -> str:
    if not result.any():
        return ": it is all zeros"
    if name == OUTPUT and _attends_over_heads(case, inputs, result):
        return (
            ": it attends over the heads, not the tokens. "
            "The layout is [batch, tokens, heads, head_dim]; transpose only for a kernel that wants heads first"
        )
    return ""


def _attends_over_heads(case: Case, inputs: Inputs, output: Tensor) -> bool:
    problem = case.problem
    if problem.features - {"causal"} or problem.heads == 1:
        return False
    q, k, v, got = (x[:1, :16].transpose(1, 2).double() for x in (inputs.q, inputs.k, inputs.v, output))
    oracle = Oracle()
    return row_error(got, oracle.call(q, k, v, oracle.plan(problem, Lengths.fixed(1, problem.heads)))) < 0.05
