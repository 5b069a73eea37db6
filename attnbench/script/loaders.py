"""What a script's DataLoader spends its time on.

A ranking seldom reaches a second epoch, so the wait for the first one stands for each epoch's start.
"""

import time
import weakref
from contextlib import suppress
from dataclasses import dataclass

from torch.utils.data import IterableDataset

from attnbench.attention import compat
from attnbench.results.record import Loader


@dataclass
class _Epoch:
    iterator: "weakref.ref[compat.LoaderIterator]"  # a strong reference would keep its workers alive
    workers: int
    restart_ms: float | None
    batches_before: int  # that the epoch before this one had
    batches: int = 0


class Loaders:
    def __init__(self) -> None:
        self._epochs: dict[int, _Epoch] = {}  # each dataset's latest, by its id
        self._latest: _Epoch | None = None
        self._starting: dict[int, float] = {}  # the seconds that its workers took to start
        self._stopping: dict[int, float] = {}

    def add_a_start(self, dataset: object, seconds: float) -> None:
        self._starting[id(dataset)] = seconds

    def add_an_end(self, iterator: compat.LoaderIterator, seconds: float) -> None:
        self._stopping[id(compat.loader_of(iterator)[0])] = seconds

    def add_a_batch(self, iterator: compat.LoaderIterator, seconds: float) -> None:
        dataset, workers, keeps_workers = compat.loader_of(iterator)
        if not (epoch := self._epochs.get(id(dataset))) or epoch.iterator() is not iterator:
            seconds += self._starting.pop(id(dataset), 0) + self._stopping.pop(id(dataset), 0)
            restart_ms = 1000 * seconds if workers and not keeps_workers else None
            epoch = _Epoch(weakref.ref(iterator), workers, restart_ms, epoch.batches if epoch else 0)
        epoch.batches += 1
        self._latest = self._epochs[id(dataset)] = epoch

    def latest(self, batches_a_step: int) -> Loader | None:
        """At the end of a step, that is the training's loader."""
        if not (epoch := self._latest):
            return None
        loader = Loader(workers=epoch.workers, batches_a_step=batches_a_step, restart_ms=epoch.restart_ms)
        if epoch.batches_before >= epoch.batches:  # a script may leave its epochs early, even after one batch
            loader.batches = epoch.batches_before
        elif epoch.restart_ms and (iterator := epoch.iterator()) is not None:
            with suppress(TypeError, NotImplementedError):  # a sampler need have no length
                loader.batches = len(iterator)
        return loader

    def load_samples(self, seconds: float) -> None:
        """Take samples from the training's dataset. An iterable one is left alone, since that would use them up."""
        if not self._latest or (iterator := self._latest.iterator()) is None:
            return
        dataset, end = compat.loader_of(iterator)[0], time.perf_counter() + seconds
        with suppress(Exception):  # it may need a worker's set-up, or other keys. Then no line is named
            for index in range(0 if isinstance(dataset, IterableDataset) else len(dataset)):
                dataset[index]
                if time.perf_counter() > end:
                    break
