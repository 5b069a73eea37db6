"""A training run's losses and times, read from the device only once it has passed them."""

import csv
import math
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from attnbench.results.record import Point
from attnbench.timing.timer import Clock

_POINTS = 400


@dataclass
class History:
    """One entry for each step. Plain values, since a checkpoint holds it."""

    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # in steps so far, without validation and checkpoints
    rates: list[float] = field(default_factory=list)
    validation: dict[int, float] = field(default_factory=dict)

    def curve(self) -> list[Point]:
        """Means over equal stretches."""
        stride = max(1, math.ceil(len(self.losses) / _POINTS))
        ends = [(start, min(start + stride, len(self.losses))) for start in range(0, len(self.losses), stride)]
        return [
            Point(step=end, seconds=self.seconds[end - 1], loss=fmean(self.losses[start:end])) for start, end in ends
        ]

    def validation_curve(self) -> list[Point]:
        return [Point(step=step, seconds=self.seconds[step - 1], loss=loss) for step, loss in self.validation.items()]


class Logs:
    """metrics.csv and TensorBoard's events. Steps after the history, which a kill has undone, are dropped."""

    def __init__(self, folder: Path, history: History) -> None:
        self.history, self._written = history, 0
        folder.mkdir(parents=True, exist_ok=True)
        self._file = (folder / "metrics.csv").open("w", newline="")
        self._csv = csv.writer(self._file)
        self._csv.writerow(["step", "seconds", "lr", "loss", "validation_loss"])
        self._board: TensorBoardLogger | None = None
        self.write()
        options: Any = {"default_hp_metric": False, "purge_step": len(history.losses) + 1}
        self._board = TensorBoardLogger(folder, name="", version="tensorboard", **options)

    def write(self) -> None:
        history = self.history
        for index in range(self._written, len(history.losses)):
            figures = {"lr": history.rates[index], "loss": history.losses[index]}
            validation = history.validation.get(index + 1)
            self._csv.writerow([index + 1, round(history.seconds[index], 4), *figures.values(), validation])
            if self._board:
                self._board.log_metrics(
                    figures | ({} if validation is None else {"validation_loss": validation}), index + 1
                )
        self._written = len(history.losses)
        self._file.flush()

    def close(self) -> None:
        self._file.close()
        if self._board:
            self._board.finalize("success")


class Recorder:
    def __init__(self, clock: Clock, history: History) -> None:
        self.clock, self.history = clock, history
        self._pending: deque[tuple[Any, Any, Tensor, float]] = deque()
        self.resume()

    def resume(self) -> None:
        """The time since the last step is not training."""
        self._start = self.clock.mark()

    def add(self, loss: Tensor, rate: float) -> None:
        on_host = loss.to("cpu", non_blocking=True)
        end = self.clock.mark()
        self._pending.append((self._start, end, on_host, rate))
        self._start = end

    def collect(self, *, wait: bool = False) -> None:
        history = self.history
        if wait:
            self.clock.settled()
        while self._pending and self.clock.passed(self._pending[0][1]):
            start, end, loss, rate = self._pending.popleft()
            history.losses.append(float(loss))
            so_far = history.seconds[-1] if history.seconds else 0
            history.seconds.append(so_far + self.clock.between(start, end) / 1000)
            history.rates.append(rate)
