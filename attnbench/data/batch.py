from typing import Protocol

from torch import Tensor

from attnbench.attention.lengths import Lengths


class Batch:
    """A model's keyword arguments, and where the documents lie.

    No dataclass, so that Lightning does not take it apart to cast and move it.
    """

    def __init__(self, tensors: dict[str, Tensor], lengths: Lengths) -> None:
        self.tensors, self.lengths = tensors, lengths

    def take(self, rows: slice) -> "Batch":
        return Batch({name: tensor[rows] for name, tensor in self.tensors.items()}, self.lengths.take(rows))


class Batches(Protocol):
    def __getitem__(self, index: int) -> Batch: ...
