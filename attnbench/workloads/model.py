"""A model as a workload, whoever wrote it."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from attnbench.data.batch import Batch
from attnbench.generators import seed_all
from attnbench.loop import phases
from attnbench.loop.compile import compile_arguments, compiled, follow_later_edits, key_the_cache_by_sdpa_kernels
from attnbench.loop.precision import exact_frequencies
from attnbench.models.fast.loss import IGNORE
from attnbench.workloads.steppable import SteppableWorkload

if TYPE_CHECKING:
    from attnbench.loop.trainer import TrainingLoop

_CHECKED_ROWS = 2
_TOKENS_IN_A_PIECE = 2048


class ModelWorkload(SteppableWorkload):
    loop: "TrainingLoop | None" = None  # while it trains
    takes_gradients_itself = False  # inside its forward pass
    swaps_written_out = False  # some attention that it writes out with matmuls goes to the backend
    _last_loss: Tensor | None = None

    @cached_property
    def module(self) -> nn.Module:
        seed_all(self.config.train.seed)
        module = self.build().to(self.device)
        self.set_mode(module)
        key_the_cache_by_sdpa_kernels()
        with exact_frequencies(module):
            return module if self.precision.weights == torch.float32 else module.to(self.precision.weights)

    def set_mode(self, module: nn.Module) -> None:
        module.train(self.backward)

    @property
    def entry(self) -> Callable[..., Any]:
        """What takes a batch's arguments."""
        return self.module

    @cached_property
    def forward(self) -> Callable[..., Any]:
        """`entry`, compiled as the cell asks."""
        settings = self.config.compile
        if settings.enabled and self.is_users_code:
            follow_later_edits()
        if settings.scope == "model":
            return compiled(self.entry, settings)
        for block in self.blocks():
            block.compile(**compile_arguments(settings))
        return self.entry

    def uncompiled(self) -> AbstractContextManager[Any]:
        """Run the model eagerly. A backend that compiles its own kernel still does, where that can be told apart."""
        if self.config.compile.scope == "block" and self.config.compile.enabled:
            return torch.compiler.set_stance("force_eager")  # type: ignore[no-any-return]
        return patch.object(self, "forward", self.entry)

    def run(self, steps: Iterator[None]) -> None:
        if not self.config.trains:
            super().run(steps)
            return
        self.build_again()
        self.loop = self.new_loop()
        self.loop.run(steps)

    def new_loop(self, first_step: int = 0, last_step: int = -1) -> "TrainingLoop":
        from attnbench.loop.trainer import TrainingLoop  # the check goes without Lightning, which loads meanwhile

        return TrainingLoop(self, self.feed, first_step, last_step)

    def step(self, batch: Batch) -> None:
        arguments = self.arguments(batch)
        phases.begin("forward")
        self._last_loss = self.forward_pass(arguments)

    @property
    def last_loss(self) -> Tensor | None:
        return self.loop.last_loss if self.loop else self._last_loss

    def weights(self) -> list[Tensor]:
        return [*self.module.parameters(), *self.module.buffers()]

    def uncompiled_models(self) -> dict[str, nn.Module]:
        return {} if self.config.compile.enabled else {"": self.module}

    def optimizers(self) -> Sequence[Optimizer]:
        return self.loop.trainer.optimizers if self.loop else ()

    def why_no_gradient(self) -> str:
        """Suggest why the loss might not depend on attention."""
        return "Is it computed from something that was detached?"

    def why_another_function(self) -> str | None:
        """Say what this cell is known to compute otherwise than the backends do."""
        return None

    def has_validation(self) -> bool:
        return True

    def require_trainable(self) -> list[str]:
        """Raise InputError if `fit` would not train the model as it asks. Return notes on how it is trained."""
        return []

    def build_again(self) -> bool:
        """Replace the model by a new one if the passes so far may have left traces in it. Say whether that was so."""
        return False

    def before_step(self, step: int) -> None:
        """Do any upkeep between optimizer steps, outside the graph."""

    def kept_as_it_is(self) -> AbstractContextManager[None]:
        """Undo what passes inside do to the model, so that a real training starts from it as it was built."""
        return nullcontext()

    def rehearse(self, batch: Batch) -> None:
        """Plan ahead, before compiled code meets a batch of a new shape or the model in another mode."""

    def cut(self, batch: Batch) -> Batch:
        """Take as few rows as the check can afford, since it holds the model in fp32."""
        return batch.take(slice(_CHECKED_ROWS))

    def has_unused_weights(self) -> bool:
        """Whether a step leaves a trained weight without a gradient."""
        return False

    def own_optimizers(self) -> Any:
        """What `configure_optimizers` returns, if the model brings its own."""
        return None

    @abstractmethod
    def build(self) -> nn.Module: ...

    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]: ...

    @abstractmethod
    def pieces(self, batch: Batch) -> list[tuple[Batch, float]] | None:
        """Smaller batches whose weighted losses add up to this one's; None if that cannot be known."""


def pieces_by_labels(batch: Batch) -> list[tuple[Batch, float]]:
    """Split a batch whose loss is the mean over its labels."""
    step = max(1, _TOKENS_IN_A_PIECE // batch.lengths.width)
    pieces = [batch.take(slice(row, row + step)) for row in range(0, len(batch.lengths.rows), step)]
    targets = [int((piece.tensors["labels"] != IGNORE).sum()) for piece in pieces]
    # Some models make NaN of a piece without labels.
    return [(piece, count / sum(targets)) for piece, count in zip(pieces, targets, strict=True) if count]
