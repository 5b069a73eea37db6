"""Carries tensors between the axes of the first product and those of a later view of its result.

What is carried only broadcasts to the scores, and stays as small as it can: a mask for [windows, 1, queries, keys] does
not grow by the heads because the scores were viewed in five dimensions. It may have further axes at its end.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]


class View(NamedTuple):
    """A permutation, or else a reshape."""

    before: Shape
    after: Shape
    order: tuple[int, ...] | None = None

    def reversed(self) -> "View":
        order = self.order and tuple(self.order.index(axis) for axis in range(len(self.order)))
        return View(self.after, self.before, order)

    def carry(self, x: Tensor) -> Tensor:
        rest = tuple(x.shape[len(self.before) :])
        if self.order:
            return x.permute(*self.order, *range(len(self.order), x.ndim))
        expanded, shape = list(x.shape), list[int]()
        for old, new in _groups(self.before, self.after):
            is_constant = all(x.shape[axis] == 1 for axis in old)
            for axis in () if is_constant else old:
                expanded[axis] = self.before[axis]
            shape += [1 if is_constant else self.after[axis] for axis in new]
        x = x if tuple(expanded) == tuple(x.shape) else x.expand(expanded)
        return x if (*shape, *rest) == tuple(x.shape) else x.reshape(*shape, *rest)

    def axis_before(self, axis: int) -> int | None:
        """None if this axis is merged from several, or is part of one."""
        if self.order:
            return self.order[axis]
        old, new = next(group for group in _groups(self.before, self.after) if axis in group[1])
        return old[0] if len(old) == len(new) == 1 else None


def _groups(before: Shape, after: Shape) -> Iterator[tuple[range, range]]:
    """Pair the shortest runs of axes that hold the same elements."""
    old = new = 0
    while old < len(before) or new < len(after):
        old_is_one, new_is_one = old < len(before) and before[old] == 1, new < len(after) and after[new] == 1
        if old_is_one or new_is_one:
            old_end, new_end = old + bool(old_is_one), new + bool(new_is_one)
        else:
            old_end, new_end = old + 1, new + 1
            while (here := prod(before[old:old_end])) != (there := prod(after[new:new_end])):
                old_end, new_end = (old_end + 1, new_end) if here < there else (old_end, new_end + 1)
        yield range(old, old_end), range(new, new_end)
        old, new = old_end, new_end


def extended(views: tuple[View, ...], view: View) -> tuple[View, ...]:
    """Reshapes in a row count as one, so that scores which are flattened and viewed back keep their axes."""
    if views and not views[-1].order and not view.order:
        views, view = views[:-1], View(views[-1].before, view.after)
    return views if not view.order and view.before == view.after else (*views, view)


def carried_back(x: Tensor, views: Sequence[View]) -> Tensor:
    for view in reversed(views):
        x = view.reversed().carry(x)
    return x


def carried_on(x: Tensor, views: Sequence[View]) -> Tensor:
    for view in views:
        x = view.carry(x)
    return x


def first_axis(axis: int | None, views: Sequence[View]) -> int | None:
    """Which axis of the first product this one of the last view is."""
    for view in reversed(views):
        axis = None if axis is None else view.axis_before(axis)
    return axis
