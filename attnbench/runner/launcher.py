"""What the scheduler needs to know about a kind of cell, and the launcher of models. `scripts.py` has the other."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from attnbench.nvml import Gpu
from attnbench.processes.child import Launched
from attnbench.processes.messages import Failed, TrialJob
from attnbench.results.record import Cell, Footprint
from attnbench.runner.side_by_side import HOST_BYTES_OF_A_JOB
from attnbench.runner.state import RunState

_TRIALS_FOR_A_CORE = 3  # more would only put off the first result


@dataclass(frozen=True)
class Needs:
    """What one launch takes while it starts beside others."""

    footprint: Footprint
    host_bytes: int
    cores: float


class Launcher(ABC):
    """Starts the processes that time some cells. A launch is one such process, in which cells take turns."""

    most_turns = 1  # in one launch
    gpus: Sequence[Gpu] = ()  # those that it trains on

    @abstractmethod
    def needs(self) -> Needs | None:
        """Return None if a launch must start alone."""

    def split(self, turns: list[TrialJob]) -> list[list[TrialJob]]:
        """Share out the turns of one round among launches."""
        return [turns[first : first + self.most_turns] for first in range(0, len(turns), self.most_turns)]

    @abstractmethod
    def start(self, turns: list[TrialJob], place: int, wave: int) -> Launched:
        """Start the launch at this place in a wave of so many."""

    def blame(self, turns: list[TrialJob], child: Launched, failure: Failed) -> tuple[TrialJob, Failed] | None:
        """Say whose failure it is, once the child is closed. With None, all turns that are left start again."""
        return turns[0], failure


class ModelLauncher(Launcher):
    """A model or the operator gets a fresh process for each trial, since no row may inherit anything from another."""

    def __init__(self, run: RunState, cell: Cell, gpus: list[Gpu]) -> None:
        self.run, self.cell, self.gpus = run, cell, gpus[: cell.config.devices]

    def needs(self) -> Needs | None:
        if not self.cell.footprint or self.cell.config.devices > 1:
            return None
        return Needs(self.cell.footprint, HOST_BYTES_OF_A_JOB, 1 / _TRIALS_FOR_A_CORE)

    def start(self, turns: list[TrialJob], place: int, wave: int) -> Launched:
        return self.run.start(turns[0])
