"""The Lightning module that every cell trains with."""

from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from attnbench.data.batch import Batch
from attnbench.training import phases
from attnbench.training.subject import Subject


def make_optimizer(module: nn.Module, lr: float) -> Optimizer:
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": 0.1},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=lr, betas=(0.9, 0.95), fused=True)


class TrainingModule(LightningModule):
    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.subject = subject
        self.model = subject.module
        self.settings = subject.config.train
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        # A CUDA graph overwrites its gradients in the next micro-batch, so they need a home outside of it.
        self._keeps_gradients = subject.config.compile.cuda_graphs and self.settings.accumulate > 1

    def configure_optimizers(self) -> Any:
        if self._keeps_gradients:
            for parameter in self._trained:
                parameter.grad = torch.zeros_like(parameter)
        return self.subject.own_optimizers() or make_optimizer(self.model, self.settings.lr)

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> dict[str, Any]:
        return self.subject.arguments(batch)

    def training_step(self, arguments: dict[str, Any], batch_index: int) -> Tensor:
        if batch_index % self.settings.accumulate == 0:
            self.subject.before_step(self.global_step)
        phases.begin("forward")
        loss = self.subject.loss(arguments)
        phases.begin("backward")
        return loss

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        phases.begin("optimizer")
        # Lightning's own clipping refuses a fused optimizer under mixed precision.
        if self.settings.clip:
            if scaler := getattr(self.trainer.precision_plugin, "scaler", None):
                scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self._trained, self.settings.clip)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        optimizer.step(closure=optimizer_closure)
        optimizer.zero_grad(set_to_none=not self._keeps_gradients)

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Done after the step. Lightning does it after the next forward pass, which adds them to the peak memory."""
