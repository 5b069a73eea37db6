"""Keeps the steps of one start, row by row, and times rows for longer until all have had the same work."""

from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import replace

from attnbench.config.schema import MeasureSettings
from attnbench.script.same_work import SameWork
from attnbench.script.timed_steps import Row, Step

Gather = Callable[[list[Step]], list[list[Step]]]


class Turns:
    def __init__(self, measure: MeasureSettings, gather: Gather) -> None:
        """`gather` gives every rank's steps. All ranks must decide alike, or they would wait for each other."""
        self.measure, self._gather = measure, gather
        self.rows: list[Row] = []
        self.history: list[Step] = []
        self._latest: list[Step] = []  # those that the ranks have not compared yet
        self._row: Row | None = None  # whose turn it is
        self._shapes: dict[int | None, set[Hashable]] = {None: set()}  # that the start has had, and each row

    def add(self, step: Step) -> None:
        self._latest.append(step)

    def begin(self, place: int | None) -> None:
        """The next steps are those of the row at this place, or with None of no row."""
        self._take_in()
        if place == len(self.rows):
            self.rows.append(Row())
        self._row = None if place is None else self.rows[place]

    def add_window(self, step_ms: list[float]) -> None:
        """The latest steps were timed, and took so long."""
        assert self._row
        window = self._latest[-len(step_ms) :]
        for step, ms in zip(window, step_ms, strict=True):
            step.ms = ms
        self._take_in()
        self._row.timed += window
        self._row.first_window = self._row.first_window or len(window)

    @property
    def work(self) -> SameWork:
        return SameWork(self.history, self.rows, self.measure.min_steps, self.measure.seconds)

    def are_latest_usual(self, counted: list[Step], count: int) -> list[bool]:
        """Say which of so many latest steps were like `counted`, the steps of the row whose turn it is."""
        assert self._row
        self._take_in()
        work = self.work
        return [work.is_usual(step, self._row, counted) for step in self.history[-count:]]

    def even_out(self, time_window: Callable[[int], Generator[None, None, list[float]]]) -> Iterator[None]:
        """Give further windows to the rows that need them. `time_window` times the row at a place."""
        while (place := self.work.row_that_needs_more()) is not None:
            self.begin(place)
            self.add_window((yield from time_window(place)))

    def _take_in(self) -> None:
        steps, self._latest = self._latest, []
        ranks = self._gather([replace(step, counts=None) for step in steps])
        of_the_start, of_the_row = self._shapes[None], self._shapes.setdefault(id(self._row), set())
        for step, all_ranks in zip(steps, zip(*ranks, strict=True), strict=True):
            for name in ("ms", "size", "calls_without_gradients", "other_events", "compiled"):
                setattr(step, name, max(getattr(each, name) for each in all_ranks))  # the slowest sets the pace
            shapes = {(rank, each.shape) for rank, each in enumerate(all_ranks)}
            step.is_new, step.is_first_use = not shapes <= of_the_start, not shapes <= of_the_row
            step.shape = all_ranks[0].shape
            of_the_start |= shapes
            of_the_row |= shapes
        self.history += steps
        if self._row:
            self._row.steps += steps
