"""Counts a script's tokens: the queries of the first attention call that each backward pass goes through."""

from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.mask_reading import HIDDEN
from attnbench.attention.intercept.router import Router
from attnbench.attention.pattern import Pattern
from attnbench.workloads.base import AsIs


class _CountedError(Exception):
    """Ends a route at its router, with q, k, the call's mask, and whether its rows are packed into one."""


class _AsGiven(AsIs):
    takes_block_masks = True  # making a tensor of one would cost more than the step's attention


class _Counting(Router):
    def attend(self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, **operands: Any) -> Tensor:
        mask = operands.get("bias") if pattern.bias == "constant" else operands.get("mask")
        raise _CountedError(q, k, mask if isinstance(mask, Tensor) else None, False)

    def attend_between(self, q: Tensor, k: Tensor, *others: Any, **operands: Any) -> Tensor:
        raise _CountedError(q, k, None, True)


class TokenCount:
    """One step's. Padding is what a mask hides even from itself, and is counted on the device, without waiting."""

    _router = _Counting(_AsGiven())

    def __init__(self) -> None:
        self.slots = 0
        self.real: Any = 0
        self.known = True
        self.due = True  # this pass has not been counted

    def add(self, route: Route, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        if not (self.due and torch.is_grad_enabled()):
            return
        self.due = False
        try:
            route(self._router, *arguments, **named)
        except UnavailableError:
            self.known = False
        except _CountedError as counted:
            q, k, mask, packed = counted.args
            rows, width = q.shape[:2]
            # Three dimensions may be rows or heads, or both in one.
            self.known &= packed or (*arguments, *named.values())[0].ndim > 3
            self.slots += rows * width
            if mask is None or width != k.shape[1]:
                self.real = self.real + rows * width
            else:
                own = mask.detach()[:, 0].expand(rows, width, width).diagonal(dim1=1, dim2=2)
                self.real = self.real + (own if own.dtype == torch.bool else own > HIDDEN).sum()
