"""Finds a foreign model's attention calls and FLOPs, in forward passes that compute no attention."""

from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from attnbench import generators
from attnbench.attention.intercept.router import Router
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Call
from attnbench.data.batch import Batch
from attnbench.workloads.base import Unswapped
from attnbench.workloads.flop_count import FlopCount, has_frozen_layers
from attnbench.workloads.model import ModelWorkload
from attnbench.workloads.model_state import ModelState, unnoticed
from attnbench.workloads.recorder import Recorder
from attnbench.workloads.written_out import Search

# A model may skip or repeat layers at random, as with LayerDrop or self-conditioning.
_PASSES_TO_SEE_A_CHANGE = 8
PASSES_FOR_A_MEAN = 16
_SEARCHED_ROWS = 2


class RecordAgainError(Exception):
    """What stopped a recording pass has been put right."""


@dataclass(frozen=True)
class RecordedPass:
    batch: Batch
    calls: list[Call]
    other_flops: float | None  # of all but attention
    unswapped: list[Unswapped]
    varies: bool = False  # other passes make other calls, which then follow the first pass's in `calls`
    keeps_state: bool = False  # not only the first pass changes the model's attributes or buffers

    @property
    def first_lengths(self) -> Lengths:
        """Those of the first attention call, or the batch's if there is none."""
        return self.calls[0].lengths if self.calls else self.batch.lengths


class ModelPasses:
    def __init__(
        self, workload: ModelWorkload, router: Router, forward_pass: Callable[[dict[str, Any]], object]
    ) -> None:
        self.workload, self.recorder, self.forward_pass = workload, Recorder(router), forward_pass

    def swap_written_out(self, batch: Batch) -> bool:
        """Find the attention that the model writes out, and swap it from now on. Say whether there is any to swap."""
        module = self.workload.module
        if any(map(is_lazy, [*module.parameters(), *module.buffers()])):
            # Their first pass makes them, with the seed's draws, and cannot be undone.
            with (search := Search()):
                self.one(batch)
            return self.recorder.swap_written_out(search)
        # A search computes the scores, and those of a whole batch may not fit where the swapped model does.
        rows = {len(x) for x in batch.tensors.values() if isinstance(x, Tensor) and x.ndim}
        if len(rows) == 1 and min(rows) > _SEARCHED_ROWS:
            with suppress(Exception):  # the model may need all rows. Any other error comes again below
                return self.recorder.swap_written_out(self._search(batch.take(slice(_SEARCHED_ROWS))))
        return self.recorder.swap_written_out(self._search(batch))

    def _search(self, batch: Batch) -> Search:
        module = self.workload.module
        with unnoticed(module), Search() as search:
            state, draws = ModelState(module), generators.fingerprint()
            self.one(batch)
            if state.has_changed() or draws != generators.fingerprint():
                for _ in range(_PASSES_TO_SEE_A_CHANGE - 1):
                    self.one(batch)
        return search

    def first(self, batch: Batch) -> RecordedPass:
        """Record the model's first pass, and find out whether later ones differ."""
        module = self.workload.module
        state, draws = ModelState(module), generators.fingerprint()
        first = self.one(batch)
        if not state.has_changed() and draws == generators.fingerprint():
            return first
        with unnoticed(module):
            state = ModelState(module)
            later = [self.one(batch)]
            first = replace(first, keeps_state=state.has_changed())
            later += [self.one(batch) for _ in range(_PASSES_TO_SEE_A_CHANGE - 1)]
        if all(each.calls == first.calls and each.other_flops == later[0].other_flops for each in later):
            return replace(first, other_flops=later[0].other_flops)  # without tables that are computed once
        others = dict.fromkeys(call for each in later for call in each.calls if call not in first.calls)
        return replace(first, calls=[*first.calls, *others], other_flops=None, varies=True)

    def mean_counts(self, batch: Batch, *, varies: bool) -> dict[Call, float]:
        """How often a pass on this batch makes each call."""
        passes = PASSES_FOR_A_MEAN if varies else 1
        with unnoticed(self.workload.module) if varies else nullcontext():
            counts = Counter(call for _ in range(passes) for call in self.one(batch).calls)
        return {call: count / passes for call, count in counts.items()}

    def one(self, batch: Batch) -> RecordedPass:
        while True:
            with suppress(RecordAgainError):
                return self._attempt(batch)

    def _attempt(self, batch: Batch) -> RecordedPass:
        workload = self.workload
        module, arguments = workload.module, workload.arguments(batch)
        with (
            torch.compiler.set_stance("force_eager"),
            workload.precision.autocast(workload.device),
            torch.set_grad_enabled(workload.backward),  # which tells a trained bias from a mask
            self._without_activations(),
            FlopCount(trains=workload.backward) as count,
            self.recorder.watching(),
        ):
            calls = self.recorder.calls_in(lambda router: self.forward_pass(arguments))
        unknown = count.unknown or has_frozen_layers(module) or workload.takes_gradients_itself
        return RecordedPass(batch, calls, None if unknown else count.total, self.recorder.unswapped)

    def _without_activations(self) -> AbstractContextManager[Any]:
        """A recording has no backward pass to save them for, unless the model makes one itself."""

        def when_needed(_: None) -> NoReturn:
            self.workload.takes_gradients_itself = True
            raise RecordAgainError

        if self.workload.takes_gradients_itself:
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(lambda _: None, when_needed)
