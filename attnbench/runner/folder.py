"""A run's folder: a new one, or one to resume."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from attnbench.atomic import partial_name
from attnbench.config.experiment import Experiment, RunPlan
from attnbench.config.secrets import hidden
from attnbench.errors import InputError
from attnbench.results import store
from attnbench.results.ranking import is_finished
from attnbench.results.record import Cell, Environment, Invocation, Results, RunKind, Shard
from attnbench.results.shards import cells_of_shard
from attnbench.runner.resume import config_to_resume, has_other_code, imported_versions, setup_changes, source_digests

RANKS = ".ranks"  # where the ranks of a `fit` meet, perhaps before the first has made the rest
_OURS = {store.FILE_NAME, partial_name(store.FILE_NAME), ".lock", "cache", "logs", "traces"}
_MIN_FREE_BYTES = 64 << 20


class RunFolder:
    def __init__(self, path: Path, *, is_ours: bool = False) -> None:
        self.path, self._is_ours = path, is_ours  # if not, and it is there already, the user has made it
        self.cache, self.logs = path.resolve() / "cache", path.resolve() / "logs"

    @classmethod
    def unused(cls, name: str) -> "RunFolder":
        for number in count(1):
            path = Path("runs") / (name if number == 1 else f"{name}-{number}")
            try:
                path.mkdir(parents=True)
            except OSError as error:
                if not path.exists():
                    raise InputError(
                        f"cannot create {path}: {error.strerror}. Name another folder with --out"
                    ) from None
            else:
                return cls(path, is_ours=True)
        raise AssertionError

    @contextmanager
    def held(self) -> Iterator[None]:
        """Create it, and keep other runs out. A run that ends without results leaves nothing behind."""
        lock = FileLock(self.path / ".lock", timeout=0)
        self._is_ours |= not os.path.lexists(self.path)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in self.path.iterdir()} - {RANKS}
            if names and store.FILE_NAME not in names and (names - _OURS or ".lock" not in names):
                raise InputError(f"{self.path} holds other files, and no run to resume. Name a new or empty folder")
            if store.FILE_NAME in names:
                store.load(self.path)  # the user's own file of that name ends the run before anything is put beside it
            if (free := shutil.disk_usage(self.path).free) < _MIN_FREE_BYTES:
                raise InputError(f"the disk of {self.path} has only {free >> 20} MiB free. Free some, or use --out")
            lock.acquire()
            self.logs.mkdir(exist_ok=True)
            self.cache.mkdir(exist_ok=True)
        except Timeout:
            raise InputError(f"another run is writing to {self.path}") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}. Name another folder with --out") from None
        try:
            yield
        finally:
            if not (self.path / store.FILE_NAME).exists():
                self._remove_what_is_ours()
            lock.release()

    def _remove_what_is_ours(self) -> None:
        """By name, since the user or their script may have put something here meanwhile."""
        for entry in (self.path / name for name in sorted(_OURS, reverse=True)):
            if entry.is_dir():
                shutil.rmtree(entry, ignore_errors=True)
            else:
                entry.unlink(missing_ok=True)
        if self._is_ours:
            with suppress(OSError):
                self.path.rmdir()

    def resumed(self, fresh: Results, note: Callable[[str], None]) -> Results:
        if not (self.path / store.FILE_NAME).exists():
            self._empty_the_cache()  # of a run that was killed before it saved, perhaps with other data
            return fresh
        stored = store.load(self.path)
        if changes := setup_changes(stored, store.without_secrets(fresh)):
            hint = ", where train.resume can name a checkpoint of this one" if stored.kind == "fit" else ""
            raise InputError(f"cannot resume {self.path}: {'; '.join(changes)}. Use a new --out folder{hint}")
        if has_other_code(stored, fresh) and stored.kind == "run" and not is_finished(stored):
            kept = self.path / f"results-{stored.started[:19].replace(':', '')}.json"
            store.write_whole(kept, stored.model_dump_json(indent=1))
            note(f"attnbench has changed since this run began, so its rows are timed anew. {kept} has their trials.")
            self._empty_the_cache()
            return fresh
        stored.measure = fresh.measure
        for cell in stored.cells:
            cell.config = config_to_resume(cell, fresh)
        return stored

    def _empty_the_cache(self) -> None:
        shutil.rmtree(self.cache)
        self.cache.mkdir()

    def tidy(self, finished: bool) -> None:
        if finished:
            shutil.rmtree(self.cache, ignore_errors=True)
        for log in self.logs.iterdir():
            with suppress(OSError):
                if not log.stat().st_size:
                    log.unlink()


def new_results(
    kind: RunKind, experiment: Experiment, plan: RunPlan, environment: Environment, shard: Shard | None
) -> Results:
    cells = cells_of_shard(plan.cells, shard) if shard else plan.cells
    invocation = invocation_of(experiment)
    return Results(
        kind=kind,
        name=experiment.name,
        command=invocation.command(kind, shard) if invocation else _call_of(experiment),
        invocation=invocation,
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        environment=environment.model_copy(
            update={"sources": source_digests(plan), "versions": imported_versions(plan) | environment.versions}
        ),
        config=plan.config,
        measure=plan.settings.measure.model_copy(update={"trials": 1} if kind == "fit" else {}),
        scaled_down=plan.scaled_down,
        shard=shard,
        method="rounds",
        cells=[Cell(**vars(cell)) for cell in cells],
    )


def invocation_of(experiment: Experiment) -> Invocation | None:
    """Record the command's arguments. A config that was given as a dict has none."""
    if isinstance(experiment.source, Mapping):
        return None
    config = None if experiment.source is None else str(experiment.source)
    return Invocation(config=config, overrides=experiment.overrides, script=experiment.command)


def _call_of(experiment: Experiment) -> str:
    source = dict(experiment.source) if isinstance(experiment.source, Mapping) else experiment.source
    arguments = hidden([source, *experiment.overrides], (cell.config for cell in experiment.early_cells))
    return f"attnbench.run({', '.join(map(repr, arguments))})"
