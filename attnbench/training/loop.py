"""Runs Trainer.fit for as long as a caller wants steps."""

import logging
import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from attnbench.attention.lengths import Lengths
from attnbench.data.batch import Batch, Batches
from attnbench.training import phases
from attnbench.training.module import TrainingModule
from attnbench.training.ranks import Ranks
from attnbench.training.subject import Subject

_REMEMBERED = 100_000  # batches


class Feed:
    """An endless loader whose source can be swapped. It has a length, since Lightning prefetches from one without."""

    def __init__(self, batches: Batches, ranks: Ranks | None = None, position: int = 0) -> None:
        self.ranks = ranks or Ranks()
        self.switch_to(batches)
        self.position = position

    def switch_to(self, batches: Batches) -> None:
        self.batches, self.position = batches, 0
        self.served: deque[tuple[Lengths, float]] = deque(maxlen=_REMEMBERED)  # with the seconds that each took

    def at(self, position: int) -> Batch:
        return self.batches[position * self.ranks.count + self.ranks.index]

    def catch_up(self) -> None:
        """Let a source that can only be read in order reach the position."""
        if self.position:
            self.at(self.position - 1)

    def keep_latest(self, count: int) -> None:
        """Of `served`. If none was, the one before the position stands for it."""
        self.served = deque(self.served or [(self.at(self.position - 1).lengths, 0.0)] * count, maxlen=count)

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
    def __init__(self, subject: Subject, feed: Feed, first_step: int = 0, last_step: int = -1) -> None:
        """The steps are what a LightningModule of the user's sees as `global_step` and `max_steps`."""
        super().__init__(subject, feed)
        self.module, self.first_step, self.last_step = TrainingModule(subject), first_step, last_step

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return self.trainer.optimizers

    @property
    def wrapped(self) -> nn.Module:
        """By the strategy."""
        assert self.trainer.model is not None
        return self.trainer.model

    def run(self, steps: Iterator[None]) -> None:
        config = self.subject.config
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", module="lightning")
        self._steps = steps
        self.trainer = Trainer(
            **self.feed.ranks.trainer_options(self.subject),
            precision=config.precision,
            accumulate_grad_batches=config.train.accumulate,
            max_epochs=1,
            max_steps=max(self.last_step, self.first_step + 1) if self.last_step > 0 else -1,
            limit_val_batches=0,
            use_distributed_sampler=False,
            barebones=True,
            callbacks=[self],
        )
        progress = self.trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress
        progress.optimizer.step.total.completed = self.first_step  # `global_step` has no setter
        with suppress(_NoStepsError):
            self.trainer.fit(self.module, self.feed)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if next(self._steps, _DONE) is _DONE:
            raise _NoStepsError

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning has divided each by `accumulate`, so their sum is the step's mean.
        accumulate, loss = self.subject.config.train.accumulate, outputs["loss"]
        self.last_loss = loss if batch_idx % accumulate == 0 else self.last_loss + loss
        if (batch_idx + 1) % accumulate == 0 and next(self._steps, _DONE) is _DONE:
            trainer.should_stop = True


_DONE = object()


class _NoStepsError(Exception):
    """Lightning would make one step before it looks at `should_stop`."""
