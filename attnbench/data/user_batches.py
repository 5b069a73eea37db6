"""The user's own batches."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnbench.attention.lengths import Lengths
from attnbench.data.batch import Batch
from attnbench.errors import InputError


class OwnBatches:
    """Read as training would read them, so a slow loader shows. At its end, the iterable is made again."""

    def __init__(self, make: Callable[[], Any], seed: int, measure: Callable[[dict[str, Any]], Lengths]) -> None:
        self.make, self.seed, self.measure = make, seed % 2**32, measure
        self._stream: Iterator[dict[str, Any]] = iter(())
        self._position: int | None = None

    def __getitem__(self, index: int) -> Batch:
        if self._position is None or index < self._position:
            for seed in (random.seed, np.random.seed, torch.manual_seed):
                seed(self.seed)
            self._stream, self._position = self._endless(), 0
        while True:
            tensors = next(self._stream)
            self._position += 1
            if self._position > index:
                return Batch(tensors, self.measure(tensors))

    def _endless(self) -> Iterator[dict[str, Any]]:
        while True:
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
                raise InputError(
                    "it gives no batch. It is called again each time that its batches end", key="data.name"
                )


def token_lengths(tensors: Mapping[str, Any]) -> Lengths | None:
    """The real tokens of each row, where the usual names tell."""
    mask, ids = tensors.get("attention_mask"), tensors.get("input_ids")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return Lengths.padded((mask != 0).sum(1).tolist(), mask.shape[1])
    if isinstance(ids, Tensor):
        return Lengths.fixed(ids.numel() // ids.shape[-1], ids.shape[-1])
    return None
