"""What the harness needs of a model, whoever wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attnbench.attention.backend import Backend
from attnbench.attention.check.bench import Strides
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem
from attnbench.config.schema import CellConfig
from attnbench.data.batch import Batch, Batches
from attnbench.training.compiling import compile_arguments, compiled
from attnbench.training.precision import PRECISIONS


@dataclass(frozen=True)
class Site:
    """Attention as the model calls it."""

    problem: Problem
    lengths: Lengths
    strides: Strides
    calls: int  # in one forward pass


class Subject(ABC):
    def __init__(self, config: CellConfig, device: torch.device, data_cache: Path) -> None:
        self.config, self.device, self.data_cache = config, device, data_cache
        self.precision = PRECISIONS[config.precision]

    @cached_property
    def module(self) -> nn.Module:
        torch.manual_seed(self.config.train.seed)
        module = self.build().to(self.device)
        return module if self.precision.weights == torch.float32 else module.to(self.precision.weights)

    @cached_property
    def forward(self) -> Callable[..., Any]:
        """The module, compiled as the cell asks."""
        settings = self.config.compile
        if settings.scope == "model":
            return compiled(self.module, settings)
        for block in self.blocks():
            block.compile(**compile_arguments(settings))
        return self.module

    def loss(self, arguments: dict[str, Any]) -> Tensor:
        if self.config.compile.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        loss: Tensor = self.forward(**arguments)
        return loss

    def before_step(self, step: int) -> None:  # noqa: B027 (most models have nothing to do)
        """Upkeep between optimizer steps, outside the graph."""

    def notes(self) -> list[str]:
        """What a reader of this cell's figures should know about the model."""
        return []

    @abstractmethod
    def build(self) -> nn.Module: ...

    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]: ...

    @abstractmethod
    def batches(self, seed: int) -> Batches: ...

    @abstractmethod
    def problems(self) -> list[Problem]:
        """What a backend has to accept."""

    @abstractmethod
    def use(self, backend: Backend) -> None: ...

    @abstractmethod
    def sites(self, batch: Batch) -> list[Site]:
        """For the backend in use."""

    @abstractmethod
    def arguments(self, batch: Batch) -> dict[str, Any]:
        """The batch on the device, with attention planned for it. Not compiled, and timed."""

    @abstractmethod
    def pieces(self, batch: Batch) -> list[tuple[Batch, float]] | None:
        """Smaller batches whose weighted losses add up to this one's; None if that cannot be known."""

    @abstractmethod
    def flops(self, lengths: Lengths) -> float | None:
        """Of one forward pass."""
