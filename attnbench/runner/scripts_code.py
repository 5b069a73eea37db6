"""Keeps what a script's rows have compiled, so that a second ranking and `exec` start warm.

All rows of a command share one folder, and so one entry of the cache. Inductor finds a graph there by its content.
"""

import getpass
import json
import shutil
import tempfile
from pathlib import Path

from attnbench.results.record import Cell, Results
from attnbench.runner import compile_cache
from attnbench.runner.state import RunState
from attnbench.script.names import INDUCTOR

_COLD_SECONDS = "attnbench-seconds.json"  # of each row, by its id


def entry_for(cell: Cell, results: Results) -> Path:
    """The same for all rows of the cell's command."""
    plain = cell.config.model_validate(cell.config.model_dump(mode="json", include={"script", "vars", "env"}))
    return compile_cache.entry_of(cell.model_copy(update={"config": plain, "mix": None}), results.environment)


class ScriptsCompiledCode:
    def __init__(self, run: RunState, cell: Cell, folder: Path, seen_as: Path) -> None:
        self._run, self._entry = run, entry_for(cell, run.results)
        self._folder, self._seen_as = folder / INDUCTOR, seen_as / INDUCTOR

    def restore(self, cells: list[Cell]) -> None:
        """A resumed run has its own code there already."""
        if self._run.results.measure.cache and not any(cell.compile for cell in cells):
            compile_cache.restore(self._entry, self._folder, self._seen_as)

    def keep(self, cells: list[Cell]) -> None:
        """A row that an earlier run compiled gets that run's seconds, which are what a first training pays."""
        records = {cell.id: cell.compile for cell in cells if cell.compile}
        if not self._run.results.measure.cache or not records:
            return
        file = self._folder / _COLD_SECONDS
        cold: dict[str, float] = json.loads(file.read_bytes()) if file.exists() else {}
        for own, record in records.items():
            if record.seconds < cold.get(own, 0):
                record.seconds, record.cached = cold[own], True
            cold[own] = record.seconds
        self._run.save()
        try:
            file.write_text(json.dumps(cold))
            compile_cache.store(self._entry, self._folder, sum(cold.values()), self._seen_as)
        except OSError as error:
            self._run.progress.note(compile_cache.not_kept(self._entry, error))


def hand_to_inductor(entry: Path, environment: dict[str, str]) -> None:
    """Add an entry's files to Inductor's own cache. Files that are there stay, since a training may be using them."""
    if not entry.exists():
        return
    default = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
    (cache := Path(environment.get(compile_cache.CACHE_VARIABLE) or default).absolute()).mkdir(
        parents=True, exist_ok=True
    )
    unpacked = Path(tempfile.mkdtemp(prefix="attnbench-", dir=cache))
    try:
        compile_cache.restore(entry, unpacked, cache)
        for file in [file for file in unpacked.rglob("*") if file.is_file() and file.name != _COLD_SECONDS]:
            if not (target := cache / file.relative_to(unpacked)).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
    finally:
        shutil.rmtree(unpacked, ignore_errors=True)
