"""Hands a loop its batches, and remembers what it has handed out."""

from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any, Literal

from torch import Tensor

from attnbench.attention.lengths import Lengths
from attnbench.data.batch import Batch, Batches
from attnbench.loop import phases
from attnbench.loop.ranks import Ranks

_REMEMBERED = 100_000  # batches
_SHAPES = 4

# Why a batch is worth checking again: it is the last, holds the longest document or the most, or has a new shape.
Served = Literal["last", "longest", "most"] | tuple[Any, ...]


class Feed:
    """An endless loader whose source can be swapped. It has a length, since Lightning prefetches from one without."""

    batches: Batches

    def __init__(self, ranks: Ranks) -> None:
        self.ranks, self.position = ranks, 0
        self.served: deque[tuple[Lengths, float]] = deque(maxlen=_REMEMBERED)  # with the seconds that each took
        self.shapes: deque[Hashable] = deque(maxlen=_REMEMBERED)  # also of those before a switch
        # Each with its merit, its position, and itself.
        self._notable: dict[Served, tuple[tuple[int, ...], int, Batch | None]] = {}

    def switch_to(self, batches: Batches, position: int = 0) -> None:
        self.batches, self.position = batches, position
        self.served.clear()
        self._notable.clear()

    def at(self, position: int) -> Batch:
        return self.batches[position * self.ranks.count + self.ranks.index]

    def catch_up(self) -> None:
        """Let a source that can only be read in order reach the position."""
        if self.position:
            self.at(self.position - 1)

    def skip(self, count: int) -> list[Hashable]:
        """Pass over some batches, and give their shapes."""
        self.position += count
        return [self.at(position).shape for position in range(self.position - count, self.position)]

    def latest(self, count: int) -> list[tuple[Lengths, float]]:
        """The last entries of `served`. If nothing was served, the batch before the position stands for them."""
        return list(self.served)[-count:] or [(self.at(self.position - 1).lengths, 0.0)] * count

    def notable(self) -> dict[Served, Batch]:
        """The batches since the last switch that differ most from each other."""
        by_position = sorted(self._notable.items(), key=lambda item: item[1][1])
        batches: dict[int, Batch] = {}
        for _, (_, position, batch) in by_position:
            batches[position] = batches.get(position) or batch or self.at(position)
        return {why: batches[position] for why, (_, position, _) in by_position}

    def _note(self, batch: Batch) -> None:
        tensors, rows = [x for x in batch.tensors.values() if isinstance(x, Tensor)], batch.lengths.rows
        merits: dict[Served, tuple[int, ...]] = {"last": (self.position,)}
        if batch.lengths.batching == "fixed":
            merits["longest"] = (sum(x.numel() for x in tensors),)
        else:
            # Among equals the latest counts, since state that a backend keeps has had the most time to go stale.
            longest, documents = max(max(row, default=0) for row in rows), sum(map(len, rows))
            merits |= {"longest": (longest, documents, self.position), "most": (documents, longest, self.position)}
        self.shapes.append(shape := batch.shape)
        if shape in self._notable or sum(isinstance(why, tuple) for why in self._notable) < _SHAPES:
            merits[shape] = (self.position,)
        # One that is on the device is read again later, since holding it would add to the peak memory.
        held = batch if all(x.is_cpu for x in tensors) else None
        for why, merit in merits.items():
            if why not in self._notable or merit > self._notable[why][0]:
                self._notable[why] = (merit, self.position, held)

    def __len__(self) -> int:
        return 1 << 40

    def __iter__(self) -> Iterator[Batch]:
        while True:
            phases.begin("data")
            start = phases.timed_seconds()
            batch = self.at(self.position)
            self.served.append((batch.lengths, phases.timed_seconds() - start))
            self._note(batch)
            self.position += 1
            yield batch
