"""The operator check: does a backend compute its problem's function, and that function's gradients?"""

from attnbench.attention.backend import Backend
from attnbench.attention.check.case import Case, WrongError
from attnbench.attention.check.dropout import check_dropout
from attnbench.attention.check.hostile import fragilities
from attnbench.attention.check.mask_probe import check_mask
from attnbench.attention.check.side_effects import check_random_state
from attnbench.attention.check.tolerance import check_capped_values, check_sharp_values, check_values
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem, Strides, Use

__all__ = ["Case", "WrongError", "check_case", "check_operator", "fragilities"]


def check_operator(backend: Backend, problem: Problem, lengths: Lengths, *, strides: Strides | None = None) -> float:
    """Return the largest error as a share of its tolerance, or raise WrongError. `strides` are the model's."""
    return check_case(Case(backend, problem, lengths, strides))


def check_case(case: Case, *, sharp: bool = True, use: Use | None = None) -> float:
    """As `check_operator`. Without `sharp` it leaves out the inputs whose faults depend on no state and no length."""
    steady = case.without_dropout()
    shares = [check_values(steady.used(use or Use()))]
    check_mask(steady)
    if sharp:
        shares += [check_capped_values(steady), check_sharp_values(steady)]
    if steady is not case:
        shares.append(check_dropout(case, sharp=sharp))
    if sharp:
        check_random_state(case)
    return max(shares)
