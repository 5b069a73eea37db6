"""The commands that train with a run's winner, and the table of finished trainings."""

import json
import shlex
from collections.abc import Mapping
from pathlib import Path

from attnbench import numbers
from attnbench.changes import Changes
from attnbench.config.roles import is_unchanged
from attnbench.config.schema import CellConfig
from attnbench.config.secrets import unfilled
from attnbench.report.labels import cell_label, settings_by_key, varying_keys
from attnbench.report.table import Grid
from attnbench.results.record import Cell, Invocation, Results
from attnbench.settings import picked

_SECTIONS = {"model": "model.name", "data": "data.name", "compile": "compile.mode"}


def fit_command(results: Results, cell: Cell, varying: list[str]) -> str | None:
    """The run's own command with every swept key fixed. None if the cell trains nothing, or the config was a dict."""
    if not cell.config.trains or not results.invocation:
        return None
    config, arguments = results.invocation.config, results.invocation.overrides
    written = results.config["parts"][cell.part] if cell.part else results.config
    sweep, flat = written.get("sweep", {}), settings_by_key(cell.sized_config)
    changed = _changed_keys(cell.sized_config)
    axes = [key for key in (*sweep, *written.get("baseline", ())) if key not in ("add", "skip")]
    inside = [key for key in changed if any(key.startswith(f"{axis}.") for axis in axes)]
    sized = ["data.batch_size"] if cell.batch_size else []
    keys = [_SECTIONS.get(axis, axis) for axis in axes] + inside + [key for key in varying if key in changed] + sized
    fixed = ({"part": cell.part} if cell.part else {}) | {key: flat[key] for key in keys if key in flat}
    replaced = {*fixed, *axes, "sweep.add", "sweep.skip"}
    if "compile.mode" in fixed and f"compile={fixed['compile.mode']}" in arguments:
        replaced.add("compile")
    if "data.batch_size" in fixed:
        replaced.add("data.tokens_per_batch")
    kept = [x for x in arguments if _key(x) not in replaced and not x.startswith(("measure", "sweep"))]
    # `compile=inductor` reads better, but would clash with an argument that sets the section.
    if [key for key in fixed if key.startswith("compile.")] == ["compile.mode"] and "compile" not in map(_key, kept):
        fixed = {"compile" if key == "compile.mode" else key: value for key, value in fixed.items()}
    settings = [f"{key}={_typed(value)}" for key, value in fixed.items()]
    rules = [f"sweep.{name}=[]" for name in ("add", "skip") if name in sweep]
    return Invocation(config=config, overrides=[*kept, *settings, *rules]).command("fit")


def exec_command(results: Results, cell: Cell) -> str:
    """The command that trains a script with this cell's changes. A lower precision must be named."""
    script = cell.config.script
    assert script
    assert results.folder
    words, folder = script.filled(cell.config.vars), Path(results.folder)
    # `exec` also stops a command whose placeholders have not been filled in.
    if not is_unchanged(cell.config) or cell.config.env or unfilled(words):
        changes = Changes(cell.config, cell.habits).by_name.values()
        lower = [change.setting() for change in changes if change.lowers_precision()]
        words = ["attnbench", "exec", str(folder), *lower, "--", *words]
    # The folder's name is absolute where the script was started somewhere else than attnbench.
    elsewhere = folder.is_absolute() and not (results.invocation and results.invocation.script)
    return f"cd {shlex.quote(script.directory)} && {shlex.join(words)}" if elsewhere else shlex.join(words)


def what_to_fill_in(command: str, env: Mapping[str, str]) -> str:
    """Give the words that follow "To train with it" where the command, or the row's `env`, lacks its secrets."""
    variables = [name for name, value in env.items() if unfilled(value)]
    tasks = [
        f"{verb} {', '.join(names)}" for verb, names in (("fill in", unfilled(command)), ("export", variables)) if names
    ]
    return f", first {' and '.join(tasks)} (no secret is stored)" if tasks else ""


def _changed_keys(config: CellConfig) -> set[str]:
    changed = config.model_dump(mode="json", exclude_defaults=True)
    return {key for key in settings_by_key(config) if picked(changed, [tuple(key.split(".")[:2])])}


def _key(argument: str) -> str:
    return argument.partition("=")[0]


def _typed(value: object) -> str:
    plain = isinstance(value, str) and value.replace("-", "_").isidentifier() and value not in ("true", "false", "null")
    return str(value) if plain else json.dumps(value, separators=(",", ": "))


def training_grid(results: Results) -> Grid | None:
    keys, rows = varying_keys(cell.config for cell in results.cells), []
    for cell in results.cells:
        if cell.fit and (curve := cell.fit.curve):
            latest = f"{cell.fit.latest_loss:.4f}"
            validation = f"{cell.fit.validation[-1].loss:.4f}" if cell.fit.validation else ""
            figures = [f"{cell.fit.steps:,}", numbers.significant(curve[-1].seconds), latest, validation]
            rows.append([cell_label(cell.config, keys), cell.id, *figures])
    headings = ["cell", "id", "steps", "seconds", "loss (last 5%)", "validation loss"]
    return Grid("Training", headings, rows) if rows else None
