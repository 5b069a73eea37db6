"""Hands a loop its batches, and remembers what it has handed out."""

import time
from collections import deque
from collections.abc import Iterator

from attnbench.attention.lengths import Lengths
from attnbench.data.batch import Batch, Batches
from attnbench.loop import phases
from attnbench.loop.distributed import Ranks

_REMEMBERED = 100_000  # batches


class Feed:
    """An endless loader whose source can be swapped. It has a length, since Lightning prefetches from one without."""

    batches: Batches

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.position = ranks, 0
        self.served: deque[tuple[Lengths, float]] = deque(maxlen=_REMEMBERED)  # with the seconds that each took

    def switch_to(self, batches: Batches, position: int = 0) -> None:
        self.batches, self.position = batches, position
        self.served.clear()

    def at(self, position: int) -> Batch:
        return self.batches[position * self.ranks.count + self.ranks.index]

    def catch_up(self) -> None:
        """Let a source that can only be read in order reach the position."""
        if self.position:
            self.at(self.position - 1)

    def latest(self, count: int) -> list[tuple[Lengths, float]]:
        """The last entries of `served`. If nothing was served, the batch before the position stands for them."""
        return list(self.served)[-count:] or [(self.at(self.position - 1).lengths, 0.0)] * count

    def __len__(self) -> int:
        return 1 << 40

    def __iter__(self) -> Iterator[Batch]:
        while True:
            phases.begin("data")
            start = time.perf_counter()
            batch = self.at(self.position)
            self.served.append((batch.lengths, time.perf_counter() - start))
            self.position += 1
            yield batch
