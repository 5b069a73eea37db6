"""What is kept of each step of a start, and of each row."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

_MOST_STEPS, MOST_SECONDS = 128, 20  # that are added to a row's window


@dataclass(eq=False)
class Step:
    number: int = 0  # in the script's training, from 1
    ms: float = 0.0
    shape: Hashable = None  # of its batch, where that is known
    size: float = 1.0  # its tokens with padding, or some other measure of its batch
    calls_without_gradients: int = 0  # of its model, or of attention
    other_events: int = 0  # how often it saved, put a module into eval mode or skipped an update
    is_new: bool = False  # no earlier step of the start had its shape
    is_first_use: bool = False  # no earlier step of its row had its shape
    compiled: bool = False  # something was compiled in it
    counts: Any = None  # whatever else the caller wants to add up


@dataclass(eq=False)
class Row:
    """One row's steps in a start."""

    steps: list[Step] = field(default_factory=list)  # all of them, with those that warm it up
    timed: list[Step] = field(default_factory=list)
    first_window: int = 0  # how many of the timed ones came before any were added

    def is_exhausted(self, cycle: float | None = None, most_seconds: float = MOST_SECONDS) -> bool:
        """Say whether it is to get no more steps. It gets two cycles, however long they take."""
        added = self.timed[self.first_window :]
        is_long = len(added) >= _MOST_STEPS or seconds_of(added) >= most_seconds
        return is_long and len(self.timed) >= 2 * (cycle or 0)


def seconds_of(steps: Sequence[Step]) -> float:
    return sum(step.ms for step in steps) / 1000
