"""Finds the sizes of a model's inputs that change from step to step, and tells the compiler of them.

By itself, torch.compile makes a graph for the first shape, and at the second shape another that takes any. A training
then runs that one to its end. Told in advance, it makes only the second, so a ranking times the code of the long run
and compiles once. `dynamic=True` would not do: it makes every size and float symbolic, and traces BERT twice as long.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch

from attnbench.nested import shapes_in, tensors_with_a_shape
from attnbench.results.record import InputSize


class SizeWatch:
    def __init__(self) -> None:
        self.changing: set[InputSize] = set()
        self._first: dict[int, list[torch.Size]] = {}  # by the root

    def add(self, root: int, given: Any) -> set[InputSize]:
        """Return the sizes that have changed for the first time."""
        shapes = shapes_in(given)
        first = self._first.setdefault(root, shapes)
        if list(map(len, shapes)) != list(map(len, first)):  # a call with other arguments gets a graph of its own
            return set()
        new = {
            InputSize(root, tensor, dim)
            for tensor, shape in enumerate(shapes)
            for dim, size in enumerate(shape)
            if size != first[tensor][dim]
        } - self.changing
        self.changing |= new
        return new


@contextmanager
def marked(sizes: Iterable[InputSize], given: Any) -> Iterator[None]:
    """`sizes` are those of the root that is `given` this. The compiler still fixes one if the model needs that.

    A mark is an attribute of the script's own tensor. If it stayed, it would be saved with that, and would change what
    the script compiles by itself.
    """
    tensors = tensors_with_a_shape(given)
    before = [(x, deepcopy(_marks_of(x))) for x in tensors]
    for size in sizes:
        if size.tensor < len(tensors) and size.dim < tensors[size.tensor].dim():
            torch._dynamo.maybe_mark_dynamic(tensors[size.tensor], size.dim)
    try:
        yield
    finally:
        for x, own in before:
            for name in _marks_of(x):
                delattr(x, name)
            vars(x).update(own)


def _marks_of(x: torch.Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if "_dynamo_" in name}
