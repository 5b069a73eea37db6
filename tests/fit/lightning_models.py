"""A LightningModule whose weights depend on its hooks, and batches that are the same wherever they are read."""

import copy
from types import SimpleNamespace

import lightning
import torch
from torch import nn

from attnbench.loop.hooks import HONOURED

CALLS = []


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.norm = nn.Linear(8, 48), nn.BatchNorm1d(6)

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(*self.qkv(self.norm(x))[:, None].chunk(3, -1))


class Distilling(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.student, self.aux = Net(), nn.Parameter(torch.ones(()))
        self.register_buffer("validated", torch.zeros(()))

    def setup(self, stage):
        self.teacher = copy.deepcopy(self.student).requires_grad_(False).eval()

    def training_step(self, batch, batch_idx):
        y = self.student(batch["x"])
        loss = (y - self.teacher(batch["x"]) - 1).square().mean() + (1 + batch_idx % 3) * self.aux**2
        return {"loss": loss, "decay": 0.9}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for average, weight in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
            average.lerp_(weight.detach(), 1 - outputs["decay"])

    def validation_step(self, batch, batch_idx):
        loss = self.student(batch["x"]).square().mean()
        self.validated += (1 + batch_idx) * loss
        self.log("val_loss", loss)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05, eps=1e-2)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        return [optimizer], [{"scheduler": scheduler, "interval": "step", "frequency": 2}]


class Edited(Distilling):
    """Thaws a layer after three steps, and hooks another after six."""

    def __init__(self):
        super().__init__()
        self.student.qkv.requires_grad_(False)

    def training_step(self, batch, batch_idx):
        return {"loss": (self.student(batch["x"]) - 1).square().mean() + self.aux**2, "decay": 0.9}

    def on_train_batch_start(self, batch, batch_idx):
        if self.global_step == 3:
            self.student.qkv.requires_grad_(True)
        if self.global_step == 6:
            self.student.norm.register_forward_hook(lambda _, inputs, output: 3 * output)


class Watched(Distilling):
    """Notes each hook in CALLS, and keeps a count where no snapshot of a module looks."""

    def __init__(self):
        super().__init__()
        self.helper = SimpleNamespace(steps=0)

    def training_step(self, batch, batch_idx):
        self.helper.steps += 1
        if self._trainer:
            CALLS.append(("training_step", self.helper.steps, batch_idx))
        return super().training_step(batch, batch_idx)

    def on_train_end(self):
        CALLS.append(("on_train_end",))
        self.student.load_state_dict(self.teacher.state_dict())


def _noting(name):
    def hook(self, *arguments, **named):
        numbers = [x for x in (*arguments, *named.values()) if isinstance(x, int | float)]
        CALLS.append((name, self.global_step, self.training, self.aux.grad is None, *numbers))
        return getattr(Distilling, name)(self, *arguments, **named)

    return hook


for _name in set(HONOURED) - set(vars(Watched)):
    setattr(Watched, _name, _noting(_name))


def with_hooks(names):
    return type("WithHooks", (Distilling,), dict.fromkeys(names, lambda self, *_: None))()


def batches(split):
    generator = torch.Generator().manual_seed(len(split))
    return [{"x": torch.randn(2, 6, 8, generator=generator)} for _ in range(32)]


def training_batches():
    return batches("train")
