"""The one timer. Its functions are generators: each `yield` lets the workload make one step."""

import math
from bisect import bisect_left
from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Any

import torch

from attnbench.config.schema import MeasureSettings
from attnbench.loop import phases
from attnbench.profiling.trace import synchronize

_STEADY = 0.03  # between the medians of two runs of steps
_RUN = 3
_MAX_COMPILING_STEPS = 50
_MARGIN = 1.1  # so that a window lasts long enough even if its steps get a little faster
_LATEST = 16  # marks to take a pace from; reading thousands would hold up the host


class Clock:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def host(self) -> float:
        return phases.timed_seconds()

    def settled(self) -> float:
        """The time once the device has finished all its work."""
        synchronize(self.device)
        return self.host()

    def glance(self, expected: float) -> float:
        """The time now, without waiting for anything."""
        return self.host()

    def mark(self) -> Any:
        """A point in the device's stream, without waiting for it."""
        if self.device.type != "cuda":
            return self.host()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event, phases.UNTIMED.seconds

    def passed(self, mark: Any) -> bool:
        return bool(self.device.type != "cuda" or mark[0].query())

    def between(self, first: Any, second: Any) -> float:
        """Milliseconds."""
        if self.device.type != "cuda":
            return float(second - first) * 1000
        return float(first[0].elapsed_time(second[0]) - 1000 * (second[1] - first[1]))


class SharedClock(Clock):
    """Gives all ranks the same times, the slowest's, so that they all decide alike."""

    def __init__(self, device: torch.device, highest: Callable[[float], float]) -> None:
        super().__init__(device)
        self.highest = highest

    def settled(self) -> float:
        synchronize(self.device)
        return self.highest(self.host())  # ranks that are timed together share a node, and its clock

    def glance(self, expected: float) -> float:
        return expected  # asking the others would hold up the step


@dataclass(frozen=True)
class WarmUp:
    steps: int
    steady: bool
    step_seconds: float


@dataclass(frozen=True)
class Window:
    seconds: float
    step_ms: list[float]


def warm_up(clock: Clock, settings: MeasureSettings, compiles: Callable[[], int]) -> Generator[None, None, WarmUp]:
    """Step until compiling has stopped and the times are steady, or for three windows after the last compile."""
    times: list[float] = []
    steps = compiling_steps = 0
    end = clock.settled()
    while True:
        start, before = end, compiles()
        yield
        end = clock.settled()
        steps += 1
        if compiles() != before and compiling_steps < _MAX_COMPILING_STEPS:
            compiling_steps += 1
            times.clear()
            continue
        times.append(end - start)
        latest = median(times[-_RUN:])
        # The first fifth of a second or so brings an idle GPU's clocks up.
        long_enough = len(times) >= 2 * _RUN and sum(times) >= settings.seconds / 5
        if long_enough and abs(latest / median(times[-2 * _RUN : -_RUN]) - 1) <= _STEADY:
            return WarmUp(steps, True, latest)
        if len(times) >= 2 and sum(times) >= 3 * settings.seconds:
            return WarmUp(steps, abs(times[-1] / times[-2] - 1) <= _STEADY, latest)


def time_window(clock: Clock, settings: MeasureSettings, step_seconds: float) -> Generator[None, None, Window]:
    """One synchronisation at each end, and none between: the host runs ahead as it does in training."""
    # A host that is far ahead sees little time pass, so the count has a bound too. The warm-up waited after each
    # step, so its steps can be twice as long as these.
    expected = math.ceil(settings.seconds / step_seconds)
    enough = math.ceil(2 * settings.seconds / step_seconds)
    start = clock.settled()
    marks = [clock.mark()]
    while (steps := len(marks) - 1) < settings.min_steps or (
        steps < enough and clock.glance(start + steps * step_seconds) - start < settings.seconds
    ):
        yield
        marks.append(clock.mark())
        if steps + 1 == expected and (pace := _pace_of_a_device_that_lags(clock, marks)):
            enough = min(enough, math.ceil(_MARGIN * settings.seconds / pace))
    seconds = clock.settled() - start
    return Window(seconds, [round(clock.between(*pair), 4) for pair in pairwise(marks)])


def _pace_of_a_device_that_lags(clock: Clock, marks: list[Any]) -> float | None:
    """The seconds of its latest steps, without waiting. None if it keeps up with the host, or has hardly begun."""
    passed = bisect_left(marks, True, key=lambda mark: not clock.passed(mark))
    if not 2 * _RUN < passed < len(marks) / _MARGIN:
        return None
    return median(clock.between(*pair) for pair in pairwise(marks[:passed][-_LATEST:])) / 1000
