"""What a run tells whoever is watching: a live bar in a terminal, or one line an event in a log."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, SpinnerColumn, TextColumn
from rich.progress import Progress as Bars

from attnbench.report.labels import CellNames, printable
from attnbench.report.terminal import say
from attnbench.results.record import Cell

_SECONDS_FOR_A_PACE = 2  # results that come in one burst say nothing about it


class Progress:
    def __init__(self, console: Console) -> None:
        self.console, self.started = console, time.monotonic()
        self.name = CellNames([])
        self._first: tuple[float, float] | None = None  # when the stage's first result came, and what was done by then
        title, latest = TextColumn("{task.description}"), TextColumn("{task.fields[latest]}", "dim", markup=False)
        left = TextColumn("{task.fields[left]}")
        columns = (SpinnerColumn(), title, BarColumn(20), MofNCompleteColumn(), left, latest)
        # Seldom redrawn: on CPU, this process shares its cores with the trial.
        self.bars = Bars(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        )
        self.task = self.bars.add_task("Starting", total=None, latest="", left="")

    def __enter__(self) -> Self:
        self.bars.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self.console.is_terminal:
            self.bars.stop()

    def planned(self, cells: list[Cell]) -> None:
        self.name = CellNames(cells)

    def stage(self, title: str, total: int | None = None) -> None:
        self.bars.remove_task(self.task)
        self.task = self.bars.add_task(title, total=total, latest="", left="")
        self._first = None
        self._log(title)

    def finished(self, cell: Cell, outcome: str) -> None:
        # A script's results come in bursts, as each of its starts ends, and so have no pace.
        self._advance(self.bars.tasks[0].completed + 1, f"{self.name(cell)}: {outcome}", paced=not cell.config.script)

    def reached(self, cell: Cell, step: int, outcome: str) -> None:
        self._advance(step, f"{self.name(cell)}: step {step}, {outcome}")

    def _advance(self, done: float, text: str, *, paced: bool = True) -> None:
        left = self._time_left(done, self.bars.tasks[0].total) if paced else ""
        self.bars.update(self.task, completed=done, latest=printable(text), left=left)
        self._log(f"  {text}" + (f" ({left})" if left else ""))

    def _time_left(self, done: float, total: float | None) -> str:
        """By the pace since the first result, which alone has to wait for processes to start and for compiling."""
        self._first = self._first or (time.monotonic(), done)
        passed, since = time.monotonic() - self._first[0], done - self._first[1]
        if not total or done >= total or not since or passed < _SECONDS_FOR_A_PACE:
            return ""
        seconds = passed / since * (total - done)
        left = f"{max(1, seconds):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
        return f"about {left} left of this stage"

    def note(self, text: str) -> None:
        say(self.console, text, "yellow")

    def _log(self, text: str) -> None:
        if not self.console.is_terminal:
            say(self.console, f"{time.monotonic() - self.started:4.0f} s  {text}")
