"""Runs Trainer.fit for as long as a caller wants steps."""

import logging
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor
from torch.optim import Optimizer

from attnbench.attention.lengths import Lengths
from attnbench.data.batch import Batch, Batches
from attnbench.training import phases
from attnbench.training.module import TrainingModule
from attnbench.training.subject import Subject


class Feed:
    """An endless loader whose source can be swapped. It has a length, since Lightning prefetches from one without."""

    def __init__(self, batches: Batches) -> None:
        self.switch_to(batches)

    def switch_to(self, batches: Batches) -> None:
        self.batches = batches
        self.served: list[Lengths] = []
        self.seconds = 0.0  # spent waiting for the source

    def __len__(self) -> int:
        return 1 << 40

    def __iter__(self) -> Iterator[Batch]:
        while True:
            phases.begin("data")
            start = time.perf_counter()
            batch = self.batches[len(self.served)]
            self.seconds += time.perf_counter() - start
            self.served.append(batch.lengths)
            yield batch


class Loop(ABC):
    def __init__(self, subject: Subject, feed: Feed) -> None:
        self.subject, self.feed = subject, feed
        self.last_loss: Tensor | None = None

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return ()

    @abstractmethod
    def run(self, steps: Iterator[None]) -> None:
        """Make one step each time that `steps` yields."""


class TrainingLoop(Loop, Callback):
    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.trainer.optimizers

    def run(self, steps: Iterator[None]) -> None:
        config, device = self.subject.config, self.subject.device
        logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", module="lightning")
        self._steps = steps
        self.trainer = Trainer(
            accelerator=device.type,
            devices=[device.index] if device.type == "cuda" else 1,
            precision=config.precision,
            accumulate_grad_batches=config.train.accumulate,
            max_epochs=1,
            barebones=True,
            callbacks=[self],
            plugins=[LightningEnvironment()],  # or it would take a Slurm job's tasks for its ranks
        )
        next(steps)
        self.trainer.fit(TrainingModule(self.subject), self.feed)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        accumulate = self.subject.config.train.accumulate
        if (batch_idx + 1) % accumulate:
            return
        self.last_loss = outputs["loss"]  # divided by `accumulate`
        try:
            next(self._steps)
        except StopIteration:
            trainer.should_stop = True
