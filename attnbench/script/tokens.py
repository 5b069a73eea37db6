"""Counts a script's tokens: the queries of the first trained attention call of each forward pass."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnbench.attention import compat
from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.gradients import in_a_backward_pass
from attnbench.attention.intercept.mask_reading import HIDDEN
from attnbench.attention.intercept.router import Router
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import seems_swapped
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


class _Standing(IntEnum):
    """How well a call stands for its pass."""

    NONE = 0
    FROZEN = 1  # perhaps a teacher's, or a text encoder's
    RECOMPUTED = 2  # under reentrant checkpointing, where the first layer comes last
    TRAINED = 3


class _Count(NamedTuple):
    slots: int
    real: Any  # a number, or a tensor on the device
    needed: Any
    is_known: bool


def has_its_heads_first(q: Sequence[int], inputs: Sequence[Sequence[int]]) -> bool:
    """Whether the shapes of a model's inputs say that q is [heads, rows, ...]. Attention is the same, but not tokens.

    A q with windows or views has a multiple of the rows, and some inputs have their rows on the second axis.
    """
    if len(q) != 4 or any(q[0] in shape[:2] for shape in inputs):
        return False
    return any(len(shape) > 1 and shape[0] == q[1] and q[0] % q[1] for shape in inputs)


class TokenCount:
    """One step's. Padding is what a mask hides even from itself, and is counted on the device, without waiting."""

    _router = _Counting(_AsGiven())

    def __init__(self, beginnings: Sequence[int] = (0,), calls: int | None = None) -> None:
        """Where forward passes share a backward pass, that has `calls` trained calls, and `beginnings` begin one."""
        self._beginnings, self._calls, self._trained = beginnings, calls, 0
        self.slots = 0
        self.real: Any = 0
        self.needed: Any = 0  # the slots, if each batch were padded to its longest row
        self.is_right = True
        self._pass: _Count | None = None  # of the pass that is under way
        self._standing = _Standing.NONE

    def add(self, route: Route, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        if (self._standing == _Standing.TRAINED and self._calls is None) or not torch.is_grad_enabled():
            return
        standing = _Standing.FROZEN
        if in_a_backward_pass():
            standing = _Standing.RECOMPUTED
        elif any(isinstance(x, Tensor) and x.requires_grad for x in (*arguments, *named.values())):
            standing = _Standing.TRAINED
        self._trained += standing == _Standing.TRAINED
        if self._standing == _Standing.TRAINED:
            if standing == _Standing.TRAINED and self._trained - 1 in self._beginnings:
                self._add(self._count(route, arguments, named))
        elif standing > self._standing or standing == _Standing.RECOMPUTED:
            self._standing, self._pass = standing, self._count(route, arguments, named)

    def end_pass(self) -> None:
        if self._pass:
            self._add(self._pass)
        self.is_right &= self._calls in (None, self._trained)
        self._standing, self._pass, self._trained = _Standing.NONE, None, 0

    def _add(self, count: _Count) -> None:
        self.slots, self.real, self.needed = (
            self.slots + count.slots,
            self.real + count.real,
            self.needed + count.needed,
        )
        self.is_right &= count.is_known

    @compat.without_dispatch_modes()  # selective checkpointing counts the operators that it sees
    def _count(self, route: Route, arguments: tuple[Any, ...], named: dict[str, Any]) -> _Count:
        try:
            route(self._router, *arguments, **named)
        except UnavailableError:
            pass
        except _CountedError as counted:
            q, k, mask, packed = counted.args
            rows, width, heads = q.shape[:3]
            # With three dimensions or one head, the rows may be rows and heads in one.
            known = packed or ((*arguments, *named.values())[0].ndim > 3 and heads > 1)
            known = known and not seems_swapped(heads, width)
            if mask is None or width != k.shape[1]:
                return _Count(rows * width, rows * width, rows * width, known)
            own = mask.detach()[:, 0].expand(rows, width, width).diagonal(dim1=1, dim2=2)
            lengths = (own if own.dtype == torch.bool else own > HIDDEN).sum(1)
            return _Count(rows * width, lengths.sum(), rows * lengths.max(), known)
        return _Count(0, 0, 0, is_known=False)
