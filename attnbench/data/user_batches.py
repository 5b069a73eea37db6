"""The user's own batches."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from attnbench import generators
from attnbench.attention.lengths import Lengths
from attnbench.data.batch import Batch
from attnbench.errors import InputError

_SLOW_TO_OPEN = 0.01  # seconds


class OwnBatches:
    """They are read as training would read them, so a slow loader shows. At its end, the iterable is made again.

    Making it and reading its first batch is no part of a step. Where that is slow, it happens under `untimed`.
    """

    def __init__(
        self,
        make: Callable[[], Any],
        seed: int,
        measure: Callable[[dict[str, Any]], Lengths],
        untimed: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.make, self.seed, self.measure, self.untimed = make, seed, measure, untimed
        self._latest: tuple[int, Batch] | None = None

    def __getitem__(self, index: int) -> Batch:
        if self._latest is None or index < self._latest[0]:
            self._stream, self._latest = self._endless(), None
            with generators.kept():
                generators.seed_all(self.seed)
                self._random = generators.states()
        while self._latest is None or self._latest[0] < index:
            # The loader has its own state of the global generators, so its draws and the model's do not mix.
            with generators.kept():
                generators.restore(*self._random)
                tensors = next(self._stream)
                self._random = generators.states()
            self._latest = (self._latest[0] + 1 if self._latest else 0, Batch(tensors, self.measure(tensors)))
        return self._latest[1]

    def _endless(self) -> Iterator[dict[str, Any]]:
        slow = True
        while True:
            with self.untimed() if slow else nullcontext():
                start = time.perf_counter()
                batches = self._epoch()
                first = next(batches)
                slow = time.perf_counter() - start > _SLOW_TO_OPEN
            yield first
            yield from batches

    def _epoch(self) -> Iterator[dict[str, Any]]:
        source, empty = self.make(), True
        if not isinstance(source, Iterable) or isinstance(source, Mapping):
            raise InputError(f"it must return an iterable of dicts, not a {type(source).__name__}", key="data.name")
        for batch in source:
            if not isinstance(batch, Mapping) or not any(isinstance(x, Tensor) for x in batch.values()):
                raise InputError(
                    f"a batch must be a dict of tensors, and this is a {type(batch).__name__}. "
                    'Name its parts, as in ({"x": x, "y": y} for x, y in loader)',
                    key="data.name",
                )
            empty = False
            yield dict(batch)
        if empty:
            raise InputError("it gives no batch. It is called again each time that its batches end", key="data.name")


def token_lengths(tensors: Mapping[str, Any]) -> Lengths | None:
    """The real tokens of each row, where the usual names tell."""
    mask, ids = tensors.get("attention_mask"), tensors.get("input_ids")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return Lengths.padded((mask != 0).sum(1).tolist(), mask.shape[1])
    if isinstance(ids, Tensor):
        return Lengths.fixed(ids.numel() // ids.shape[-1], ids.shape[-1])
    return None


def lengths_in(inputs: dict[str, Any]) -> Lengths | None:
    """Read a batch's lengths off `attention_mask` or `position_ids`. None if they say more than that."""
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    tokens = next((x for name in ("input_ids", "inputs_embeds") if (x := inputs.get(name)) is not None), None)
    if tokens is None or (mask is not None and getattr(mask, "shape", None) != tokens.shape[:2]):
        return None
    rows, width = tokens.shape[:2]
    if mask is not None:
        return _between_padding(mask.cpu() != 0)
    if positions is None:
        return Lengths.fixed(rows, width)
    if positions.ndim != 2:
        return None
    positions = positions.cpu().expand(rows, width)
    starts = positions.diff(prepend=positions[:, :1]) != 1
    if starts.sum() == rows:
        return Lengths.fixed(rows, width)
    if (positions[starts] != positions[0, 0]).any():
        return None
    bounds = ([*row.nonzero()[:, 0].tolist(), width] for row in starts)
    return Lengths.packed(([b - a for a, b in pairwise(row)] for row in bounds), width)


def _between_padding(real: Tensor) -> Lengths | None:
    rows, width = real.shape
    first, sizes, place = real.byte().argmax(1), real.sum(1), torch.arange(width)
    if real.all():
        return Lengths.fixed(rows, width)
    if not torch.equal(real, (first[:, None] <= place) & (place < (first + sizes)[:, None])):
        return None
    if not first.any():
        return Lengths.padded(sizes.tolist(), width)
    # Padding on the left is a document that nothing else sees.
    return Lengths.packed(zip(first.tolist(), sizes.tolist(), strict=True), width)
