from collections.abc import Callable
from typing import Any, Literal, Protocol

from torch import Size, Tensor

from attnbench.attention.lengths import Lengths

Split = Literal["train", "validation"]


class Batch:
    """A model's keyword arguments, and where the documents lie.

    No dataclass, so that Lightning does not take it apart to cast and move it.
    """

    def __init__(self, tensors: dict[str, Any], lengths: Lengths) -> None:
        self.tensors, self.lengths = tensors, lengths

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(x.shape for x in self.tensors.values() if isinstance(x, Tensor))

    def take(self, rows: slice) -> "Batch":
        tensors = {name: x[rows] if isinstance(x, Tensor) and x.ndim else x for name, x in self.tensors.items()}
        return Batch(tensors, self.lengths.take(rows))


class Batches(Protocol):
    def __getitem__(self, index: int) -> Batch: ...


class Rotation:
    """A few batches, served in turn."""

    def __init__(self, batches: list[Batch]) -> None:
        self.batches = batches

    def __getitem__(self, index: int) -> Batch:
        return self.batches[index % len(self.batches)]


class Converted:
    def __init__(self, source: Batches, convert: Callable[[Batch], Batch]) -> None:
        self.source, self.convert = source, convert

    def __getitem__(self, index: int) -> Batch:
        return self.convert(self.source[index])
