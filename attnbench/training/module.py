"""The Lightning module that every cell trains with."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

from attnbench.data.batch import Batch
from attnbench.training import phases
from attnbench.training.subject import Subject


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
