"""A workload that attnbench builds itself, and so can also run on a batch of its choice, with any backend."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Backend
from attnbench.attention.flops import score_pairs
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Call, Problem
from attnbench.config.schema import CellConfig
from attnbench.data.batch import Batch, Batches, Split
from attnbench.loop.feed import Feed, Served
from attnbench.loop.ranks import Ranks
from attnbench.workloads.base import Work, Workload

_BATCHES_FOR_A_TYPICAL_ONE = 9
# The backward pass has twice the matmuls of the forward pass.
_FLOPS = {"forward": 1, "backward": 2, "both": 3}


class SteppableWorkload(Workload):
    def __init__(self, config: CellConfig, device: torch.device, data_cache: Path, ranks: Ranks | None = None) -> None:
        super().__init__(config, device, ranks)
        self.data_cache = data_cache
        self.feed = Feed(self.ranks)

    @property
    @abstractmethod
    def forward(self) -> Callable[..., Any]:
        """What takes a batch's arguments, compiled as the cell asks."""

    @abstractmethod
    def step(self, batch: Batch) -> None:
        """Make one step without an optimizer."""

    @abstractmethod
    def batches(self, seed: int, split: Split | None = None) -> Batches: ...

    @abstractmethod
    def problems(self) -> list[Problem]:
        """List what a backend has to accept."""

    @abstractmethod
    def use(self, backend: Backend) -> None:
        """Compute attention with this backend from now on. The check puts the oracle to use as well."""

    @abstractmethod
    def calls(self, batch: Batch) -> list[Call]:
        """List the calls of a forward pass on this batch, as the backend in use gets them."""

    @abstractmethod
    def arguments(self, batch: Batch) -> dict[str, Any]:
        """Put the batch on the device, and plan attention for it. This is timed, and not compiled."""

    @abstractmethod
    def flops(self, lengths: Lengths) -> float | None:
        """Count the FLOPs of one forward pass, if that can be done."""

    def output(self, arguments: dict[str, Any]) -> Any:
        if self.config.compile.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        return self.forward(**arguments)

    def loss(self, arguments: dict[str, Any]) -> Tensor:
        return self.loss_in(self.output(arguments))

    def loss_in(self, output: Any) -> Tensor:
        return output  # type: ignore[no-any-return]

    def forward_pass(self, arguments: dict[str, Any]) -> Tensor:
        with torch.set_grad_enabled(self.backward), self.precision.autocast(self.device):
            return self.loss(arguments)

    def require_reachable(self) -> None:
        """Raise UnreachableError if no backend would get any of its attention."""

    def batch_in_words(self) -> str | None:
        """Say what a batch holds, where the data keys do not."""
        return None

    def notes(self) -> list[str]:
        """What a reader of this cell's figures should know about the model."""
        return []

    def unmeasured_part(self) -> str | None:
        """Say what part of the model that the config names is not measured."""
        return None

    def run(self, steps: Iterator[None]) -> None:
        batches = iter(self.feed)
        for _ in steps:
            self.step(next(batches))

    def open_batches(self, seed: int) -> Callable[[], None]:
        batches = self.batches(seed)
        batches[self.ranks.index]  # a user's loader opens here, and keeps this batch for its first step
        return partial(self.feed.switch_to, batches)

    def calls_as_written(self) -> list[Call]:
        """The calls of an `as_is` row, which no backend gets."""
        return []

    def calls_just_served(self) -> dict[Served, list[Call]]:
        notable = self.feed.notable()
        calls = {batch: self.calls(batch) for batch in dict.fromkeys(notable.values())}
        return {why: calls[batch] for why, batch in notable.items()}

    def attention_calls(self) -> list[Call]:
        batches, problems = self.batches(self.config.train.seed), self.problems()
        if self.config.data.batching == "fixed" or not problems:
            return self.calls(batches[0])
        candidates = [batches[index] for index in range(_BATCHES_FOR_A_TYPICAL_ONE)]
        candidates.sort(key=lambda batch: score_pairs(problems[0].pattern, batch.lengths, device=self.device))
        return self.calls(candidates[len(candidates) // 2])

    def work(self, steps: int) -> Work:
        latest = self.feed.latest(steps * self.config.train.accumulate)
        served = Counter(lengths for lengths, _ in latest)
        flops = [(self.flops(lengths), times) for lengths, times in served.items()]
        known = [count * times for count, times in flops if count is not None]
        return Work(
            tokens=sum(lengths.tokens * times for lengths, times in served.items()),
            slots=sum(lengths.slots * times for lengths, times in served.items()),
            flops=_FLOPS[self.config.pass_] * sum(known) if len(known) == len(flops) else None,
            data_seconds=sum(seconds for _, seconds in latest),
        )

    def spare_forward_pass(self) -> Callable[[], object]:
        return partial(self.loss, self.arguments(self.feed.at(self.feed.position)))
