"""Starts one command of a run again and again, protected, and keeps what each start shows about the script."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

from attnbench.config.schema import CellConfig
from attnbench.protection.probe import best_mechanism
from attnbench.protection.rules import Rules, caches_for
from attnbench.report.advice import repeated_work_note
from attnbench.runner.state import RunState
from attnbench.script.messages import RoundOrders
from attnbench.script.start import Start

_best_mechanism = cache(best_mechanism)


class Starts:
    def __init__(self, run: RunState, config: CellConfig, name: str) -> None:
        assert config.script
        self.run, self.config, self.script = run, config, config.script
        self.cache, self.log = run.folder.cache / name, run.folder.logs / f"{name}.log"

    @cached_property
    def rules(self) -> Rules | None:
        if not self.script.protect:
            return None
        mechanism, why_no_view = _best_mechanism()
        if why_no_view:
            self.run.progress.note(
                f"This machine gives the script no private view of its files ({why_no_view}). "
                "It is stopped before it changes an old one, and its new ones are removed."
            )
        caches = caches_for(os.environ | self.config.env, Path(self.script.directory))
        return Rules(mechanism, self.cache, tuple(map(Path, self.script.may_write)), caches)

    @property
    def keep_apart(self) -> bool:
        """Whether two starts that run at once would leave each other's files alone."""
        return self.script.protect and not self.script.may_write

    def new(self, orders: RoundOrders | None = None) -> Start:
        if self.run.results.protection != "none":  # a resumed run cannot take that back
            self.run.results.protection = self.rules.mechanism if self.rules else "none"
        return Start(self.config, self.cache, self.log, self.rules, orders)

    @contextmanager
    def running(self, start: Start) -> Iterator[Start]:
        with start:
            yield start
        results = self.run.results
        results.switched_off = sorted({*results.switched_off, *start.switched_off})
        for work in start.repeated_work:
            path = str(work.path.relative_to(Path.cwd()) if work.path.is_relative_to(Path.cwd()) else work.path)
            results.repeated_work[path] = round(work.seconds, 1)
            self.run.progress.note(repeated_work_note(path, work.seconds, self.script))
        if start.start_again:
            self.rules = start.start_again.rules
            if start.start_again.note:
                self.run.progress.note(start.start_again.note)

    def keep_trace(self, start: Start, cell: str) -> None:
        if (trace := start.folder / f"{cell}.json").exists():
            (traces := self.run.folder.path / "traces").mkdir(exist_ok=True)
            trace.replace(traces / trace.name)
