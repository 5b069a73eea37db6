"""A run's folder: a new one, or one to resume. Old trials are never mixed with those of another setup."""

import ast
import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

import attnbench
from attnbench.config.experiment import RunPlan
from attnbench.config.subjects import split_function
from attnbench.errors import InputError
from attnbench.results import store
from attnbench.results.record import Cell, Environment, Kind, Results, Shard
from attnbench.results.shards import cells_of_shard

_OURS = {store.FILE_NAME, f".{store.FILE_NAME}.partial", ".lock", "cache", "logs", "traces"}
_MIN_FREE_BYTES = 64 << 20


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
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
                return cls(path)
        raise AssertionError

    @contextmanager
    def held(self) -> Iterator[None]:
        """Create it, and keep other runs out. If the run ends without results, the folder is not left behind."""
        lock = FileLock(self.path / ".lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in self.path.iterdir()}
            if names and store.FILE_NAME not in names and (names - _OURS or ".lock" not in names):
                raise InputError(f"{self.path} holds other files, and no run to resume. Name a new or empty folder")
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
            lock.release()
            if not (self.path / store.FILE_NAME).exists():
                shutil.rmtree(self.path, ignore_errors=True)

    def resumed(self, fresh: Results) -> Results:
        if not (self.path / store.FILE_NAME).exists():
            shutil.rmtree(self.cache)  # of a run that was killed before it saved, perhaps with other data
            self.cache.mkdir()
            return fresh
        stored = store.load(self.path)
        if changes := _changes(stored, fresh):
            hint = ", where train.resume can name a checkpoint of this one" if stored.kind == "fit" else ""
            raise InputError(f"cannot resume {self.path}: {'; '.join(changes)}. Use a new --out folder{hint}")
        stored.measure = fresh.measure
        return stored

    def tidy(self, finished: bool) -> None:
        if finished:
            shutil.rmtree(self.cache, ignore_errors=True)
        for log in self.logs.iterdir():
            with suppress(OSError):
                if not log.stat().st_size:
                    log.unlink()


def new_results(
    kind: Kind, name: str, command: str, plan: RunPlan, environment: Environment, shard: Shard | None
) -> Results:
    cells = cells_of_shard(plan.cells, shard) if shard else plan.cells
    return Results(
        kind=kind,
        name=name,
        command=command,
        started=datetime.now().astimezone().isoformat(timespec="seconds"),
        environment=environment.model_copy(update={"sources": _sources(plan)}),
        config=plan.config,
        measure=plan.settings.measure.model_copy(update={"trials": 1} if kind == "fit" else {}),
        scaled_down=plan.scaled_down,
        shard=shard,
        cells=[Cell(id=cell.id, group=cell.group, baseline=cell.baseline, config=cell.config) for cell in cells],
    )


def _sources(plan: RunPlan) -> dict[str, str]:
    package = Path(attnbench.__file__).parent
    measuring = ("attention", "models", "data", "training", "measure")
    contents = {
        "attnbench": [file.read_bytes() for part in measuring for file in sorted((package / part).rglob("*.py"))]
    }
    names = {part.name for cell in plan.cells for part in (cell.config.model, cell.config.data) if part}
    files = [*plan.settings.plugins, *(parts[0] for name in names if (parts := split_function(name)))]
    contents |= {str(file): [file.read_bytes()] for file in _with_local_imports(files)}
    for path in {Path(cell.config.data.path) for cell in plan.cells if cell.config.data.path}:
        # Data can be too large to read.
        data = [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
        contents[str(path)] = [f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}".encode() for file in data]
    return {name: hashlib.sha256(b"\0".join(parts)).hexdigest()[:12] for name, parts in contents.items()}


def _with_local_imports(files: list[str]) -> set[Path]:
    """These files, and those beside them that they import."""
    found: set[Path] = set()
    waiting = [(Path(file), Path(file).parent) for file in files]
    while waiting:
        file, root = waiting.pop()
        if file in found or not file.is_file():
            continue
        found.add(file)
        with suppress(SyntaxError, ValueError):  # running it says where
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    start = file.parents[node.level - 1] if isinstance(node, ast.ImportFrom) and node.level else root
                    for alias in node.names:
                        parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                        stems = [start.joinpath(*parts[: n + 1]) for n in range(len(parts))]
                        waiting += [(p, root) for stem in stems for p in (Path(f"{stem}.py"), stem / "__init__.py")]
    return found


def _changes(stored: Results, fresh: Results) -> list[str]:
    old, new = stored.environment, fresh.environment
    if fresh.kind == "fit":  # a requeued job goes on with another card of the same model
        card = {"uuid", "index", "power_limit_w"}
        old = old.model_copy(
            update={"driver": new.driver, "device": old.device.model_copy(update=new.device.model_dump(include=card))}
        )
    changes = [
        f"{name} was {old.versions.get(name, 'not installed')} and is {new.versions.get(name, 'not installed')}"
        for name in sorted(old.versions.keys() | new.versions.keys())
        if old.versions.get(name) != new.versions.get(name)
    ]
    if (old.device, old.driver) != (new.device, new.driver):
        changes.append(f"it ran on another device or driver ({old.device.name}, {old.device.uuid or old.device.type})")
    limits = {"timeout", "budget"}
    cells = [{(cell.id, cell.baseline) for cell in results.cells} for results in (stored, fresh)]
    if (
        stored.kind != fresh.kind
        or cells[0] != cells[1]
        or stored.measure.model_dump(exclude=limits) != fresh.measure.model_dump(exclude=limits)
    ):
        return [*changes, f"the config differs from that of `{stored.command}`"]
    changed = [
        name for name in old.sources.keys() | new.sources.keys() if old.sources.get(name) != new.sources.get(name)
    ]
    return changes + [f"{Path(name).name} has changed" for name in sorted(changed)]
