"""The operator check: does a backend compute its problem's function, and that function's gradients?"""

from dataclasses import replace

import torch

from attnbench.attention.backend import Backend
from attnbench.attention.check.case import Case, Wrapper, WrongError
from attnbench.attention.check.dropout import check_dropout
from attnbench.attention.check.mask_probe import check_mask
from attnbench.attention.check.tolerance import check_values
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem, Strides

__all__ = ["WrongError", "check_operator"]


def check_operator(
    backend: Backend,
    problem: Problem,
    lengths: Lengths,
    *,
    strides: Strides | None = None,
    wrap: Wrapper | None = None,
    seed: int = 0,
    packed: bool = False,
) -> float:
    """Return the largest error as a share of its tolerance, or raise WrongError.

    `strides` are those of q, k and v in the model, and `packed` says that it passes them as one tensor.
    `wrap` applies the cell's compile mode and autocast.
    """
    generator = torch.Generator(problem.device).manual_seed(seed)
    steady = replace(problem, pattern=replace(problem.pattern, dropout=0.0))
    case = Case(backend, steady, lengths, strides, wrap, generator, packed)
    share = check_values(case)
    check_mask(case)
    if problem.pattern.dropout:
        check_dropout(Case(backend, problem, lengths, strides, wrap, generator, packed), case)
    return share
