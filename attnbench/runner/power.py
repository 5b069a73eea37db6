"""Reads the cards' energy and clocks from the main process, while a trial runs."""

import threading
import time
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple, Self

from attnbench.nvml import POWER_CAP, Gpu
from attnbench.results.record import Power, Trial

_POLL_SECONDS = 0.015
_LEAST_SECONDS = 0.4  # between a window's first and last reading; less would be off by more than a few percent


class _Reading(NamedTuple):
    at: float
    millijoules: int | None
    sm_mhz: int | None
    limits: set[str]


class PowerWatch:
    """The energy counter moves in steps. Readings are taken as it moves, so that each belongs to its moment."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._readings: dict[Gpu, list[_Reading]] = {gpu: [] for gpu in gpus}
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        while self._readings and not self._stop.wait(_POLL_SECONDS):
            for gpu, readings in self._readings.items():
                energy, now = gpu.millijoules(), time.time()
                if not readings or energy != readings[-1].millijoules or (not energy and now > readings[-1].at + 0.1):
                    readings.append(_Reading(now, energy, gpu.sm_mhz(), gpu.limits()))

    def add_to(self, trial: Trial, *, with_watts: bool = True) -> None:
        """Give a trial the figures of its window, and mark it if anything but the power cap slowed a card down."""
        start = trial.began or 0
        cards = [[x for x in list(own) if start <= x.at <= start + trial.seconds] for own in self._readings.values()]
        if not cards or not all(cards):
            return
        watts = [_watts(own) for own in cards]
        clocks = [x.sm_mhz for own in cards for x in own if x.sm_mhz]
        limits = sorted({limit for own in cards for x in own for limit in x.limits})
        total = sum(watts) if with_watts and all(watts) else None
        trial.power = Power(watts=total, sm_mhz=median(clocks) if clocks else None, limited_by=limits)
        if slowed := [limit for limit in limits if limit != POWER_CAP]:
            trial.noise = trial.noise or f"the GPU was slowed down ({', '.join(slowed)})"


def _watts(readings: list[_Reading]) -> float:
    """Zero where the card does not tell."""
    first, last = readings[0], readings[-1]
    if first.millijoules is None or last.millijoules is None or last.at - first.at < _LEAST_SECONDS:
        return 0.0
    return (last.millijoules - first.millijoules) / 1000 / (last.at - first.at)
