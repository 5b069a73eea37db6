"""The processes that train one cell together."""

from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import distributed

from attnbench.processes.launchers import Rank

Value = TypeVar("Value")


class Ranks:
    """This process among them. With one process, nothing here communicates."""

    def __init__(self, rank: Rank | None = None) -> None:
        self.rank = rank or Rank()
        self.index, self.count = self.rank.index, self.rank.count

    @cached_property
    def _on_host(self) -> Any:
        """A process group whose messages do not queue behind the GPU's work."""
        return distributed.new_group(backend="gloo")

    def gather(self, value: Value) -> list[Value]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        distributed.all_gather_object(values, value, group=self._on_host)
        return values

    def highest(self, value: float) -> float:
        if self.count == 1:
            return value
        shared = torch.tensor(value, dtype=torch.float64)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, group=self._on_host)
        return float(shared)
