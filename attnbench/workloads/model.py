"""What the harness needs of a model, whoever wrote it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attnbench.attention.backend import Backend, TileShapes
from attnbench.attention.check.case import Strides
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem
from attnbench.attention.registry import get_backend
from attnbench.config.schema import CellConfig
from attnbench.data.batch import Batch, Batches, Split
from attnbench.loop.compile import compile_arguments, compiled
from attnbench.loop.precision import PRECISIONS
from attnbench.models.fast.loss import IGNORE

_CHECKED_ROWS = 2
_TOKENS_IN_A_PIECE = 2048


@dataclass(frozen=True)
class Site:
    """Attention as the model calls it."""

    problem: Problem
    lengths: Lengths
    strides: Strides
    calls: int  # in one forward pass
    plans_each_call: bool = False  # the order is entered and the bias bound in every call, not once a pass


class Subject(ABC):
    def __init__(self, config: CellConfig, device: torch.device, data_cache: Path) -> None:
        self.config, self.device, self.data_cache = config, device, data_cache
        self.precision = PRECISIONS[config.precision]
        self.backward = config.pass_ != "forward"

    @cached_property
    def module(self) -> nn.Module:
        torch.manual_seed(self.config.train.seed)
        module = self.build().to(self.device).train(self.backward or self.config.op is not None)
        return module if self.precision.weights == torch.float32 else module.to(self.precision.weights)

    @cached_property
    def backend(self) -> Backend:
        """The one that the cell names. The check puts others to `use` as well."""
        return get_backend(self.config.attention).with_tiles(TileShapes(**dict(self.config.tiles)))

    @property
    def entry(self) -> Callable[..., Any]:
        """What takes a batch's arguments."""
        return self.module

    @cached_property
    def forward(self) -> Callable[..., Any]:
        """`entry`, compiled as the cell asks."""
        settings = self.config.compile
        if settings.scope == "model":
            return compiled(self.entry, settings)
        for block in self.blocks():
            block.compile(**compile_arguments(settings))
        return self.entry

    def loss(self, arguments: dict[str, Any]) -> Tensor:
        if self.config.compile.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return self.loss_in(self.forward(**arguments))

    def loss_in(self, output: Any) -> Tensor:
        return output  # type: ignore[no-any-return]

    def has_validation(self) -> bool:
        return True

    def before_step(self, step: int) -> None:  # noqa: B027 (most models have nothing to do)
        """Upkeep between optimizer steps, outside the graph."""

    def rehearse(self, batch: Batch) -> None:  # noqa: B027 (for models whose attention is found by running them)
        """Before compiled code meets a batch of a new shape, or the model in another mode."""

    def cut(self, batch: Batch) -> Batch:
        """Small enough for the check, which holds the model in fp32."""
        return batch.take(slice(_CHECKED_ROWS))

    def own_optimizers(self) -> Any:
        """What `configure_optimizers` returns, if the model brings its own."""
        return None

    @property
    def starting_steps(self) -> int:
        """Until the compiled code is loaded and all that lasts is allocated."""
        return 2

    def held_bytes(self) -> tuple[int, int]:
        """Of inputs that are made beforehand: one step's, and those that only wait for their turn."""
        return 0, 0

    def batch_in_words(self) -> str | None:
        """Where the data keys do not say what a batch holds."""
        return None

    def notes(self) -> list[str]:
        """What a reader of this cell's figures should know about the model."""
        return []

    @abstractmethod
    def build(self) -> nn.Module: ...

    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]: ...

    @abstractmethod
    def batches(self, seed: int, split: Split | None = None) -> Batches: ...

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


def pieces_by_labels(batch: Batch) -> list[tuple[Batch, float]]:
    """For a loss that is the mean over the batch's labels."""
    step = max(1, _TOKENS_IN_A_PIECE // batch.lengths.width)
    pieces = [batch.take(slice(row, row + step)) for row in range(0, len(batch.lengths.rows), step)]
    targets = [int((piece.tensors["labels"] != IGNORE).sum()) for piece in pieces]
    # Some models make NaN of a piece without labels.
    return [(piece, count / sum(targets)) for piece, count in zip(pieces, targets, strict=True) if count]
