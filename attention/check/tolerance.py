"""Output and gradients against float64, within a multiple of the plain formula's own rounding error."""

from dataclasses import replace

import torch
from torch import Tensor

from attnbench.attention.check.case import DSINKS, DV, OUTPUT, Case, Inputs, WrongError, circumstances
from attnbench.attention.check.oracle import Kept, Oracle
from attnbench.attention.lengths import Lengths

OUTPUT_FACTOR = 3
GRADIENT_FACTOR = 5
SHARPNESS = 8
_LARGE_VALUES = 4
_BEYOND_THE_CAP = 12


def epsilon(dtype: torch.dtype) -> float:
    if dtype == torch.float64:  # the plain formula is then the oracle, and its error of zero leaves no room
        return 1e-12
    if dtype != torch.float32:
        return torch.finfo(dtype).eps
    # TF32 has the mantissa of fp16. True fp32 needs room for sums taken in another order.
    return 1e-5 if torch.get_float32_matmul_precision() == "highest" else torch.finfo(torch.float16).eps


def row_error(result: Tensor, truth: Tensor, terms: Tensor | None = None) -> float:
    """`terms` are what cancels in the truth, if anything does."""
    sizes = truth.norm(dim=-1) if terms is None else truth.norm(dim=-1).maximum(terms.norm(dim=-1))
    return _worst(_distances(result, truth), sizes)


def _distances(result: Tensor, truth: Tensor) -> Tensor:
    return (result.double() - truth).norm(dim=-1)  # type: ignore[no-any-return]


def _worst(errors: Tensor, sizes: Tensor) -> float:
    """The worst row's error, relative to that row's size plus the size of a typical one."""
    # Rows that are zero by construction (padding, a lone key's dq) say nothing about the typical size.
    sized = sizes[sizes > 1e-12]
    typical = sized.square().mean().sqrt() if len(sized) else 1.0
    return float((errors / (sizes + typical)).max())


def _compared(
    case: Case, inputs: Inputs, results: dict[str, Tensor], rows: slice, cancels: bool, kept: Kept | None
) -> dict[str, Tensor]:
    """Give each token and head of these rows its error, the plain formula's error, and its size."""
    truth, plain = case.oracle(inputs, rows, kept=kept), case.oracle(inputs, rows, case.problem.dtype, kept=kept)
    # Where two terms cancel, rounding errors have the size of the terms.
    terms = case.oracle(inputs, rows, hold_normaliser=True, kept=kept) if cancels and case.problem.backward else {}
    found = {}
    for name, true in ((name, truth[name]) for name in results):
        sizes = true.norm(dim=-1)
        if terms:
            sizes = sizes.maximum(terms[name].norm(dim=-1))
        if name == DSINKS:  # a sum over all queries, which can cancel by chance
            sizes = sizes.maximum((truth[OUTPUT] * inputs.output_gradient[rows]).sum(-1).norm() / 4)
        errors = [_distances(results[name][rows], true), _distances(plain[name], true), sizes]
        figures = torch.stack(torch.atleast_1d(errors))
        # Under dropout, dv is known only at the keys whose kept weights are.
        found[name] = figures[:, :, kept.keys] if kept and name == DV else figures
    return found


def compare_rows(
    case: Case,
    inputs: Inputs,
    results: dict[str, Tensor],
    parts: list[slice],
    *,
    cancels: bool = True,
    kept: Kept | None = None,
    largest_score: float = 0.0,
) -> float:
    """Return the largest error in these rows as a share of its tolerance, or raise WrongError."""
    found = [_compared(case, inputs, results, rows, cancels, kept) for rows in parts]
    # A fused kernel keeps `lse` in fp32 and gets its weights back from that, which the plain formula does not do.
    floor = epsilon(case.problem.dtype) + 4 * largest_score * torch.finfo(torch.float32).eps
    worst = 0.0
    for name, result in results.items():
        errors, plain_errors, sizes = torch.cat([part[name] for part in found], dim=1)
        factor = OUTPUT_FACTOR if name == OUTPUT else GRADIENT_FACTOR
        share = _worst(errors, sizes) / (factor * _worst(plain_errors, sizes) + floor)
        if not share <= 1:  # a NaN tolerance is no pass
            raise WrongError(f"{name} is off by {times(share)} the tolerance{_cause(case, inputs, name, result)}")
        worst = max(worst, share)
    return worst


def check_values(case: Case) -> float:
    """Compare on small scores, which spread the weight over many keys, so that an error in any of them shows."""
    inputs = case.random_inputs()
    results = case.candidate(inputs, between=case.random_inputs() if case.interleaves else None)
    return compare_rows(case, inputs, results, case.parts, cancels=case.problem.gradients_cancel)


def check_sharp_values(case: Case) -> float:
    """Compare on scores and values as large as a trained model's, which show a clamp or a mask that only subtracts."""
    if case.problem.pattern.test_score_deviation is None:
        return 0.0
    inputs = case.random_inputs(SHARPNESS)
    inputs = replace(inputs, v=inputs.v * _LARGE_VALUES)
    with circumstances(f"with scores as sharp as a trained model's (a deviation of {SHARPNESS})"):
        return compare_rows(case, inputs, case.candidate(inputs), case.sample, largest_score=4 * SHARPNESS)


def check_capped_values(case: Case) -> float:
    """A cap of 50 changes ordinary scores less than rounding does, so half of the queries get scores far beyond it."""
    softcap, inputs = case.problem.pattern.softcap, case.random_inputs()
    if not softcap or case.problem.qk_dim < 2:
        return 0.0
    # With the cap, all their scores are equal and have no gradient, in any dtype.
    inputs.k[..., -1], inputs.q[:, 1::2, :, -1] = 2, _BEYOND_THE_CAP * (softcap + 1) / case.problem.scale / 2
    with circumstances(f"with scores far beyond the soft cap of {softcap:g}"):
        return compare_rows(case, inputs, case.candidate(inputs), case.sample, largest_score=softcap)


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
