"""What a run tells whoever is watching: a live bar in a terminal, or one line an event in a log."""

import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Bars

from attnbench.report.labels import CellNames, printable
from attnbench.report.terminal import say
from attnbench.results.record import Cell


class Progress:
    """The events of a run. This class ignores them all."""

    def planned(self, cells: list[Cell]) -> None:
        pass

    def stage(self, title: str, total: int | None = None) -> None:
        pass

    def finished(self, cell: Cell, outcome: str) -> None:
        pass

    def reached(self, cell: Cell, step: int, outcome: str) -> None:
        pass

    def note(self, text: str) -> None:
        pass


class TerminalProgress(Progress):
    def __init__(self, console: Console) -> None:
        self.console, self.started = console, time.monotonic()
        self.name = CellNames([])
        title, latest = TextColumn("{task.description}"), TextColumn("{task.fields[latest]}", "dim", markup=False)
        columns = (SpinnerColumn(), title, BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), latest)
        # Seldom redrawn: on CPU, this process shares its cores with the trial.
        self.bars = Bars(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        )
        self.task = self.bars.add_task("Starting", total=None, latest="")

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
        self.task = self.bars.add_task(title, total=total, latest="")
        self._log(title)

    def finished(self, cell: Cell, outcome: str) -> None:
        text = f"{self.name(cell)}: {outcome}"
        self.bars.update(self.task, advance=1, latest=printable(text))
        self._log(f"  {text}")

    def reached(self, cell: Cell, step: int, outcome: str) -> None:
        text = f"{self.name(cell)}: step {step}, {outcome}"
        self.bars.update(self.task, completed=step, latest=printable(text))
        self._log(f"  {text}")

    def note(self, text: str) -> None:
        say(self.console, text, "yellow")

    def _log(self, text: str) -> None:
        if not self.console.is_terminal:
            say(self.console, f"{time.monotonic() - self.started:4.0f} s  {text}")
