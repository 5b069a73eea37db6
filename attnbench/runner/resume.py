"""What must stay the same for a run to be resumed. Old trials are never mixed with those of another setup."""

import ast
import hashlib
import sys
from contextlib import suppress
from importlib import metadata
from itertools import pairwise
from pathlib import Path

import attnbench
from attnbench.config.experiment import RunPlan
from attnbench.config.identity import cell_id
from attnbench.config.roles import settings_of_changes
from attnbench.config.schema import CellConfig
from attnbench.config.secrets import unfilled
from attnbench.errors import InputError
from attnbench.results.record import Cell, Results
from attnbench.settings import split_function

_OURS = "attnbench"  # among the versions and the sources


def source_digests(plan: RunPlan) -> dict[str, str]:
    package = Path(attnbench.__file__).parent
    measuring = ("attention", "models", "data", "workloads", "loop", "verify", "timing", "profiling", "fit", "script")
    contents = {_OURS: [file.read_bytes() for part in measuring for file in sorted((package / part).rglob("*.py"))]}
    names = {part.name for cell in plan.cells for part in (cell.config.model, cell.config.data) if part}
    names |= {getattr(cell.config.workload, key, "") for cell in plan.cells for key in ("mask_mod", "score_mod")}
    files = [*plan.settings.plugins, *(parts[0] for name in names if (parts := split_function(name)))]
    files += [file for cell in plan.cells for file in _files_in_command(cell.config)]
    contents |= {str(file): [file.read_bytes()] for file in _with_local_imports(files)}
    for path in {Path(cell.config.data.path) for cell in plan.cells if cell.config.data.path}:
        # Data can be too large to read.
        data = [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
        contents[str(path)] = [f"{file} {file.stat().st_size} {file.stat().st_mtime_ns}".encode() for file in data]
    return {name: hashlib.sha256(b"\0".join(parts)).hexdigest()[:12] for name, parts in contents.items()}


def imported_versions(plan: RunPlan) -> dict[str, str]:
    """Those of the packages that the plugins import, which need not name a `library`."""
    imported = {name for names in _with_local_imports(list(plan.settings.plugins)).values() for name in names}
    imported -= {"attnbench", "torch", *sys.stdlib_module_names}
    owners = metadata.packages_distributions() if imported else {}
    return {package: metadata.version(package) for name in sorted(imported) for package in owners.get(name, ())}


def _files_in_command(config: CellConfig) -> list[str]:
    """A script's code and its settings, as far as its command names them."""
    words = config.script.filled(config.vars) if config.script else []
    names = [word.rpartition("=")[2] for word in words if word.endswith((".py", ".sh", ".yaml", ".yml", ".toml"))]
    for module in (word.replace(".", "/") for flag, word in pairwise(words) if flag == "-m"):
        names += [f"{module}.py", f"{module}/__main__.py"]
    return [str(Path(config.script.directory, name)) for name in names if config.script]


def _with_local_imports(files: list[str]) -> dict[Path, set[str]]:
    """These files, and those beside them that they import. Each comes with the top-level names that it imports."""
    found: dict[Path, set[str]] = {}
    waiting = [(Path(file), Path(file).parent) for file in files]
    while waiting:
        file, root = waiting.pop()
        if file in found or not file.is_file():
            continue
        found[file] = set()
        with suppress(SyntaxError, ValueError):  # running it says where
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    start = file.parents[node.level - 1] if isinstance(node, ast.ImportFrom) and node.level else root
                    for alias in node.names:
                        parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                        found[file].add(parts[0])
                        stems = [start.joinpath(*parts[: n + 1]) for n in range(len(parts))]
                        waiting += [(p, root) for stem in stems for p in (Path(f"{stem}.py"), stem / "__init__.py")]
    return found


def setup_changes(stored: Results, fresh: Results) -> list[str]:
    old, new = stored.environment, fresh.environment
    if fresh.kind == "fit":  # a requeued job goes on with another card of the same model
        card = {"uuid", "index", "power_limit_w"}
        old = old.model_copy(
            update={"driver": new.driver, "device": old.device.model_copy(update=new.device.model_dump(include=card))}
        )
    changes = [
        f"{name} was {old.versions.get(name, 'not installed')} and is {new.versions.get(name, 'not installed')}"
        for name in sorted(old.versions.keys() | new.versions.keys())
        if old.versions.get(name) != new.versions.get(name) and name != _OURS
    ]
    if (old.device.type, new.device.type) == ("cpu", "cpu") and old.device.threads != new.device.threads:
        changes.append(f"the number of threads was {old.device.threads} and is {new.device.threads}")
    elif (old.device, old.driver) != (new.device, new.driver):
        changes.append(f"it ran on another device or driver ({old.device.name}, {old.device.uuid or old.device.type})")
    limits = {"timeout", "budget", "cache"}
    # Rows that nobody named come and go with what the run finds out.
    cells = [
        {(c.id, c.baseline) for c in results.cells if not c.by_default and c.id not in stored.done_already}
        for results in (stored, fresh)
    ]
    if (
        stored.kind != fresh.kind
        or cells[0] != cells[1]
        or stored.measure.model_dump(exclude=limits) != fresh.measure.model_dump(exclude=limits)
    ):
        return [*changes, f"the config differs from that of `{stored.command}`"]
    changed = [
        name for name in old.sources.keys() | new.sources.keys() if old.sources.get(name) != new.sources.get(name)
    ]
    return changes + [f"{Path(name).name} has changed" for name in sorted(changed) if name != _OURS]


def has_other_code(stored: Results, fresh: Results) -> bool:
    """Say whether attnbench's own measuring code has changed, as in an upgrade."""
    return stored.environment.sources.get(_OURS) != fresh.environment.sources.get(_OURS)


def _with_train_as_given(stored: CellConfig, fresh: Results) -> CellConfig:
    """A stored config spells out every default, and a LightningModule is clipped only if the user set `train.clip`."""
    given = (cell.config.train for cell in fresh.cells if cell.config.train.model_dump() == stored.train.model_dump())
    return stored.model_copy(update={"train": next(given, stored.train)})


def config_to_resume(cell: Cell, fresh: Results) -> CellConfig:
    """Give a stored cell what its id leaves out, as the new command has it: the secrets, and a script's `may_write`."""
    stored = cell.config
    secrets = unfilled(stored.model_dump(mode="json"))
    if not secrets and not stored.script:
        return _with_train_as_given(stored, fresh)
    if same := next((other.config for other in fresh.cells if other.id == cell.id), None):
        return same
    if not secrets:
        return stored
    # A row that the run added by itself differs from a planned one only in its backend, or a script's changes.
    keys = {"attention", "options", *(settings_of_changes(stored) if stored.script else ())}
    changes, folder = {key: getattr(stored, key) for key in keys}, Path.cwd()
    for config in (other.config.model_copy(update=changes) for other in fresh.cells):
        if cell_id(config, folder) == cell_id(stored, folder):
            return config
    raise InputError(f"cannot resume: this command has no value for {', '.join(secrets)}. Use a new --out folder")
