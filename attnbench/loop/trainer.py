"""Trains a model under Lightning's Trainer, for as long as a caller wants steps."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, Self

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from attnbench.data.batch import Batch
from attnbench.loop import phases
from attnbench.loop.feed import Feed
from attnbench.loop.strategies import Trainable, trainer_options


class Arguments:
    """Hides a batch's arguments from Lightning, whose strategies would take a plan apart to cast and move it."""

    def __init__(self, named: dict[str, Any]) -> None:
        self.named = named


class TrainingModule(LightningModule):
    def __init__(self, workload: Trainable) -> None:
        super().__init__()
        self.workload = workload
        self.model = workload.module
        self.settings = workload.config.train
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        # Sorted before FSDP flattens them.
        self._matrices = [parameter for parameter in self._trained if parameter.ndim > 1]
        self._others = [parameter for parameter in self._trained if parameter.ndim <= 1]
        # A CUDA graph overwrites its gradients in the next micro-batch, so they need a home outside of it.
        self.keeps_gradients = workload.config.compile.cuda_graphs and self.settings.accumulate > 1

    def to(self, *arguments: Any, **named: Any) -> Self:
        """Lightning casts with this, under `bf16-true`. The workload has cast all that should be."""
        return self if "dtype" in named else super().to(*arguments, **named)

    def on_train_start(self) -> None:
        if self.keeps_gradients:
            for parameter in self._trained:
                parameter.grad = torch.zeros_like(parameter)

    def configure_optimizers(self) -> Any:
        own = self.workload.own_optimizers()
        self.has_own_optimizer = own is not None
        groups = [{"params": self._matrices, "weight_decay": 0.1}, {"params": self._others, "weight_decay": 0.0}]
        return own or torch.optim.AdamW(groups, lr=self.settings.lr, betas=(0.9, 0.95), fused=True)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Arguments:
        return Arguments(self.workload.arguments(batch))

    def training_step(self, arguments: Arguments, batch_index: int) -> Tensor:
        if batch_index % self.settings.accumulate == 0:
            self.workload.before_step(self.global_step)
        phases.begin("forward")
        loss = self.workload.loss(arguments.named)
        phases.begin("backward")
        return loss

    def validation_step(self, arguments: Arguments) -> Tensor:
        """Run the model uncompiled, since a few batches would not repay a second graph."""
        return self.workload.loss_in(self.workload.entry(**arguments.named))

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        phases.begin("optimizer")
        self.unscale(optimizer)
        self.clip(self._trained)

    def unscale(self, optimizer: Optimizer) -> None:
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        # Lightning unscales for any other optimizer. Under FSDP it is also what tells all ranks of an overflow.
        is_needed = self.settings.clip or self.workload.config.strategy == "fsdp"
        if scaler and is_needed and getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)

    def clip(self, parameters: Iterable[Tensor]) -> None:
        # Lightning's own clipping refuses a fused optimizer under mixed precision.
        if not self.settings.clip:
            return
        if isinstance(wrapped := self.trainer.model, FullyShardedDataParallel):
            wrapped.clip_grad_norm_(self.settings.clip)
        else:
            nn.utils.clip_grad_norm_(parameters, self.settings.clip)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        optimizer.step(closure=optimizer_closure)
        optimizer.zero_grad(set_to_none=not self.keeps_gradients)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Do nothing. Lightning calls this after the next forward pass, so old gradients would add to the peak."""


class TrainingLoop(Callback):
    module_type = TrainingModule

    def __init__(self, workload: Trainable, feed: Feed, first_step: int = 0, last_step: int = -1) -> None:
        """The steps are what a LightningModule of the user's sees as `global_step` and `max_steps`."""
        self.workload, self.feed = workload, feed
        self.last_loss: Tensor | None = None
        self.module, self.first_step, self.last_step = self.module_type(workload), first_step, last_step

    @property
    def wrapped(self) -> nn.Module:
        """The module as DDP or FSDP has wrapped it."""
        assert self.trainer.model is not None
        return self.trainer.model

    def run(self, steps: Iterator[None]) -> None:
        """Make one optimizer step each time that `steps` yields."""
        config = self.workload.config
        for name in ("lightning.pytorch", "lightning.fabric"):
            logging.getLogger(name).setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", module="lightning")
        self._steps = steps
        self.trainer = Trainer(
            **trainer_options(self.feed.ranks.rank, self.workload),
            precision=config.precision,
            accumulate_grad_batches=config.train.accumulate,
            max_epochs=1,
            max_steps=max(self.last_step, self.first_step + 1) if self.last_step > 0 else -1,
            limit_val_batches=0,
            use_distributed_sampler=False,
            barebones=True,
            callbacks=[self],
        )
        if self.first_step:
            self._count_earlier_steps()
        with suppress(_NoStepsError):
            self.trainer.fit(self.module, self.feed)

    def _count_earlier_steps(self) -> None:
        """Let `global_step` and `batch_idx` go on from a checkpoint. Neither has a setter."""
        epoch = self.trainer.fit_loop.epoch_loop
        epoch.automatic_optimization.optim_progress.optimizer.step.total.completed = self.first_step
        epoch.batch_progress.increment_by(self.first_step * self.workload.config.train.accumulate)
        epoch.restarting = True  # or Lightning counts the batches from 0 again

    def validation_losses(self, batches: Iterable[Batch]) -> list[Tensor]:
        modes = {module: module.training for module in self.workload.module.modules()}
        self.workload.module.eval()
        losses: Any = [self.trainer.strategy.validation_step(Arguments(self.workload.arguments(x))) for x in batches]
        for module, training in modes.items():
            module.training = training
        return losses  # type: ignore[no-any-return]

    def end_training(self) -> None:
        """`fit` calls this after its last step, and before its last checkpoint."""

    def tear_down(self) -> None:
        """`fit` calls this once it is done with the model."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if next(self._steps, _DONE) is _DONE:
            raise _NoStepsError

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        # Lightning has divided each by `accumulate`, so their sum is the step's mean.
        accumulate, loss = self.workload.config.train.accumulate, outputs["loss"]
        self.last_loss = loss if batch_idx % accumulate == 0 else self.last_loss + loss
        if (batch_idx + 1) % accumulate == 0 and next(self._steps, _DONE) is _DONE:
            trainer.should_stop = True


_DONE = object()


class _NoStepsError(Exception):
    """Ends a fit that is to make no step. Lightning would make one before it looks at `should_stop`."""
