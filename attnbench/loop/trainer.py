"""Runs Trainer.fit for as long as a caller wants steps."""

import logging
import time
import warnings
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from attnbench.attention.lengths import Lengths
from attnbench.data.batch import Batch, Batches
from attnbench.loop import phases
from attnbench.loop.distributed import Ranks
from attnbench.workloads.model import Subject
from attnbench.workloads.operator import differentiate


def make_optimizer(matrices: list[nn.Parameter], others: list[nn.Parameter], lr: float) -> Optimizer:
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95), fused=True)


class Arguments:
    """Opaque, since Lightning's strategies would take a plan apart to cast and move it."""

    def __init__(self, named: dict[str, Any]) -> None:
        self.named = named


class TrainingModule(LightningModule):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.subject = subject
        self.model = subject.module
        self.settings = subject.config.train
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        # Sorted before FSDP flattens them.
        self._matrices = [parameter for parameter in self._trained if parameter.ndim > 1]
        self._others = [parameter for parameter in self._trained if parameter.ndim <= 1]
        # A CUDA graph overwrites its gradients in the next micro-batch, so they need a home outside of it.
        self._keeps_gradients = subject.config.compile.cuda_graphs and self.settings.accumulate > 1

    def on_train_start(self) -> None:
        if self._keeps_gradients:
            for parameter in self._trained:
                parameter.grad = torch.zeros_like(parameter)

    def configure_optimizers(self) -> Any:
        own = self.subject.own_optimizers()
        self.has_own_optimizer = own is not None
        return own or make_optimizer(self._matrices, self._others, self.settings.lr)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Arguments:
        return Arguments(self.subject.arguments(batch))

    def training_step(self, arguments: Arguments, batch_index: int) -> Tensor:
        if batch_index % self.settings.accumulate == 0:
            self.subject.before_step(self.global_step)
        phases.begin("forward")
        loss = self.subject.loss(arguments.named)
        phases.begin("backward")
        return loss

    def validation_step(self, arguments: Arguments) -> Tensor:
        """Not compiled: a few batches would not repay a second graph."""
        return self.subject.loss_in(self.subject.entry(**arguments.named))

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        phases.begin("optimizer")
        # Lightning's own clipping refuses a fused optimizer under mixed precision.
        if not self.settings.clip:
            return
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler and getattr(optimizer, "_step_supports_amp_scaling", False):  # it has unscaled for any other
            scaler.unscale_(optimizer)
        if isinstance(wrapped := self.trainer.model, FullyShardedDataParallel):
            wrapped.clip_grad_norm_(self.settings.clip)
        else:
            nn.utils.clip_grad_norm_(self._trained, self.settings.clip)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        optimizer.step(closure=optimizer_closure)
        optimizer.zero_grad(set_to_none=not self._keeps_gradients)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Done after the step. Lightning does it after the next forward pass, which adds them to the peak memory."""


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


class PlainLoop(Loop):
    def __init__(self, subject: Subject, feed: Feed) -> None:
        super().__init__(subject, feed)
        self._outputs: dict[Batch, Tensor] = {}
        if subject.config.pass_ == "backward":
            torch._functorch.config.donated_buffer = False  # one forward pass serves many backward passes

    def run(self, steps: Iterator[None]) -> None:
        batches = iter(self.feed)
        for _ in steps:
            self.step(next(batches))

    def step(self, batch: Batch) -> None:
        subject = self.subject
        arguments = subject.arguments(batch)
        if subject.config.pass_ == "backward":
            if batch not in self._outputs:
                self._outputs[batch] = self._forward(arguments)
            output = self._outputs[batch]
        else:
            phases.begin("forward")
            output = self._forward(arguments)
        if subject.config.op is None:
            self.last_loss = output
        elif subject.backward:
            phases.begin("backward")
            differentiate(output, arguments, batch.tensors["gradient"], again=subject.config.pass_ == "backward")

    def _forward(self, arguments: dict[str, Any]) -> Tensor:
        subject = self.subject
        with torch.set_grad_enabled(subject.backward), subject.precision.autocast(subject.device):
            return subject.loss(arguments)


def loop_for(subject: Subject, feed: Feed) -> Loop:
    return TrainingLoop(subject, feed) if subject.config.trains else PlainLoop(subject, feed)
