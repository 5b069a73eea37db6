"""One row in a start of a script: the script with that row's changes, as a workload that the timer can time."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from attnbench.attention.intercept.dispatch import traced_graphs
from attnbench.changes.backend import BackendChange
from attnbench.changes.model import MODEL
from attnbench.config.schema import CompileSettings
from attnbench.processes.messages import TrialJob
from attnbench.results.record import Compile, Loader, Trial
from attnbench.script.recording import ALIKE_CALLS, RecordedScript, Recording
from attnbench.script.steps import StepHooks
from attnbench.script.timed_steps import Row, Step
from attnbench.script.tokens import TokenCount


@dataclass
class Counts:
    """What a step did on this rank."""

    tokens: TokenCount
    calls: int = 0  # of attention, without those that are compiled or that checkpointing repeats
    calls_without_gradients: int = 0  # those among them
    calls_beside_the_training: int = 0  # those of the last kind that are not within a trained call of the model
    backward_passes: int = 0
    loader_seconds: float = 0.0
    shapes: list[torch.Size] = field(default_factory=list)  # of its trained calls' first tensors
    inputs: list[torch.Size] = field(default_factory=list)  # of what its model got
    batches: list[torch.Size] = field(default_factory=list)  # of what its DataLoaders gave


class ScriptRow(RecordedScript):
    """It is the script that makes the steps."""

    is_users_code = True

    def __init__(
        self,
        turn: TrialJob,
        recording: Recording,
        folder: Path,
        device: torch.device,
        hooks: StepHooks,
        weights: list[Tensor],
        earlier: "list[ScriptRow]",
    ) -> None:
        super().__init__(turn.config, recording, folder, device, hooks.ranks)
        self.turn, self._hooks, self._weights = turn, hooks, weights
        self.compiled_ahead: Compile | None = None
        self.are_latest_usual: Callable[[int], list[bool]] = lambda count: [True] * count  # until it has been timed
        self.planned_bytes = self.eager_calls = 0
        if twin := next((row for row in earlier if self.shares_graphs_with(row)), None):
            self.changes.by_name["backend"] = twin.changes.by_name["backend"]  # a graph holds for one router only
        backend = self.changes.by_name["backend"]
        assert isinstance(backend, BackendChange)
        self.router, self.label = backend.router, backend.label
        if self.router:
            self.backend = self.router.backend

    @property
    def last_loss(self) -> Tensor | None:
        return self._hooks.last_loss

    @property
    def loader(self) -> Loader | None:
        return self._hooks.loaders.latest(batches_a_step=max(1, self.recording.backward_passes))

    def which_steps_were_usual(self, count: int) -> list[bool]:
        return self.are_latest_usual(count)

    def load_samples_here(self, seconds: float) -> None:
        self._hooks.loaders.load_samples(seconds)

    def uncompiled_models(self) -> dict[str, nn.Module]:
        return {} if self.recording.compiles else {MODEL.name_of(root): root.module for root in MODEL.roots}

    @property
    def hides_its_calls(self) -> bool:
        """Compiled code shows none, and neither does attention that stays written out."""
        return self.config.compile.enabled or bool(self.recording.places and not self.router)

    @property
    def graphs(self) -> str:
        """Equal for rows that run the same compiled code."""
        return json.dumps(
            {key: x for key, x in self.changes.settings.items() if key != "train"}
            | {"tf32": "tf32" in self.changes.by_name}
        )

    def shares_graphs_with(self, other: "ScriptRow") -> bool:
        return self.config.compile.enabled and self.graphs == other.graphs

    @property
    def asks_for_cuda_graphs(self) -> bool:
        own = CompileSettings(mode=self.recording.habits.compile)
        return (
            self.device.type == "cuda"
            and (self.config.compile if "compile" in self.changes.by_name else own).cuda_graphs
        )

    def weights(self) -> list[Tensor]:
        return self._weights

    def optimizers(self) -> list[Optimizer]:
        return list(self._hooks.optimizers)

    @property
    def compiles_other_shapes(self) -> bool:
        """Whether compiled code has trained on other shapes than were recorded."""
        shapes = {(), *self.recording.shapes}
        return any(graph.shape not in shapes for graph in traced_graphs if graph.trains)

    def tokens_in(self, steps: list[Step]) -> tuple[int, int] | None:
        """Count the real tokens of these steps, and their places with padding. This is all ranks' sum, where known."""
        if self.recording.heads_come_first:
            return None
        counts: list[Counts] = [step.counts for step in steps]
        own: tuple[int, int] | None = None
        if not self.hides_its_calls:
            if all(x.tokens.is_right and x.tokens.slots for x in counts):
                own = int(sum(x.tokens.real for x in counts)), sum(x.tokens.slots for x in counts)
        elif (
            self.recording.tokens and not self.compiles_other_shapes and all(map(self._has_the_recorded_shapes, counts))
        ):
            tokens = round(
                self.recording.tokens * sum(x.backward_passes for x in counts) / max(1, self.recording.backward_passes)
            )
            own = (tokens, tokens) if tokens else None
        ranks = [counted for counted in self.ranks.gather(own) if counted]
        if len(ranks) < self.ranks.count:
            return None
        return sum(real for real, _ in ranks), sum(slots for _, slots in ranks)

    def _has_the_recorded_shapes(self, counts: Counts) -> bool:
        return not counts.inputs or tuple(dict.fromkeys(counts.inputs)) == self.recording.inputs

    def narrowed(self, trial: Trial, row: Row, steps: list[Step]) -> Trial:
        """Make the trial of a row's first window into that of these steps."""
        is_that_window = steps == row.timed[: row.first_window]
        seconds = trial.seconds if is_that_window else sum(step.ms for step in steps) / 1000
        share, tokens = seconds / trial.seconds, [step.counts.tokens for step in steps]
        slots = sum(x.slots for x in tokens)
        return trial.model_copy(
            update={
                "seconds": seconds,
                "step_ms": [step.ms for step in steps],
                "data_seconds": self.ranks.highest(sum(step.counts.loader_seconds for step in steps)),
                "planning_seconds": share * trial.planning_seconds,
                "waiting_seconds": share * trial.waiting_seconds,
                "needed_share": float(sum(x.needed for x in tokens)) / slots if slots else None,
                "loss": None,  # what is differentiated may be scaled, and the steps before it were other rows'
            }
        )

    def how_the_steps_differ(self, steps: list[Step]) -> str | None:
        """Attention is timed on the recorded calls, so its time only holds for steps that make about as many."""
        recorded, made = sum(kind.count for kind in self.recording.kinds), mean(step.counts.calls for step in steps)
        if self.recording.has_merged_kinds:
            return "Attention's time is left out, since its calls have so many shapes that only some were recorded."
        if self.hides_its_calls or max(recorded, made) <= ALIKE_CALLS * min(recorded, made):
            return None
        return (
            "The timed steps make another number of attention calls than the first, which was recorded and checked. "
            "So attention's time is left out."
        )
