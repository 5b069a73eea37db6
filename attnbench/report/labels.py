"""Names cells and groups by what sets them apart."""

import re
import shlex
from collections.abc import Container, Iterable, Iterator
from functools import cache
from typing import Any

from attnbench.changes import Changes
from attnbench.config.identity import idle_keys
from attnbench.config.roles import is_a_change, keys_that_set_apart
from attnbench.config.schema import BACKEND, CellConfig
from attnbench.config.workloads import HfSettings, OpSettings, short_name
from attnbench.models.settings import TransformerSettings
from attnbench.redaction import redact_message
from attnbench.results.record import Cell
from attnbench.settings import roles_in, without

# These keys have their own place in a group's title, or their own column.
_SAID_ELSEWHERE = frozenset(
    {"attention", "precision", "pass", "model.name", "model.preset", "model.id", "model.grid", "op.grid", "op.heads"}
    | {"op.head_dim", "data.seq_len", "data.name", "data.batch_size", "data.batching"}
)
_ONE_VALUE = ("data.lengths", "attention")


def printable(text: str) -> str:
    """Remove secrets, control characters, which a terminal would obey, and those that reverse the text."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]+", " ", redact_message(text))


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and key not in _ONE_VALUE:
        for name, item in value.items():
            yield from _leaves(item, f"{key}.{name}" if key else name)
    else:
        yield key, value


def settings_by_key(config: CellConfig) -> dict[str, Any]:
    hidden = [("model" if config.op else "op",), *(key for key, role in roles_in(config).items() if not role.in_labels)]
    return dict(_leaves(without(config.model_dump(mode="json"), hidden), ""))


def setting(config: CellConfig, key: str) -> Any:
    return settings_by_key(config).get(key)


@cache
def _implied(
    kind: type[TransformerSettings] | type[OpSettings] | type[HfSettings], preset: str | None
) -> dict[str, Any]:
    if issubclass(kind, HfSettings):
        return {"model.weights": False}
    values = kind.model_validate({"preset": preset} if preset else {}).model_dump(
        mode="json", exclude={"name", "preset"}
    )
    return dict(_leaves(values, "op" if issubclass(kind, OpSettings) else "model"))


def _chosen(config: CellConfig) -> dict[str, Any]:
    """List a cell's settings, with None for the sizes that the preset or the defaults imply."""
    flat, workload = settings_by_key(config), config.op or config.model
    if isinstance(workload, TransformerSettings | OpSettings | HfSettings):
        implied = _implied(type(workload), getattr(workload, "preset", None))
        flat |= {key: None for key, value in implied.items() if flat[key] == value}
    return flat


def varying_keys(configs: Iterable[CellConfig]) -> list[str]:
    settings = [_chosen(config) for config in configs]
    keys = dict.fromkeys(key for flat in settings for key in flat)
    return [key for key in keys if any(flat.get(key) != settings[0].get(key) for flat in settings)]


def varying_by_part(cells: list[Cell]) -> dict[str | None, list[str]]:
    parts = dict.fromkeys(cell.part for cell in cells)
    return {part: varying_keys(cell.config for cell in cells if cell.part == part) for part in parts}


class CellNames:
    """Names each cell of a run by the keys that vary within its part."""

    def __init__(self, cells: list[Cell], without: Container[str] = ()) -> None:
        self._keys = {part: [k for k in keys if k not in without] for part, keys in varying_by_part(cells).items()}

    def __call__(self, cell: Cell) -> str:
        label = cell_label(cell.config, self._keys[cell.part])
        return f"{cell.part}: {label}" if len(self._keys) > 1 else label


def show(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}: {show(item)}" for key, item in value.items() if item is not None) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(show, value)) + "]"
    return "default" if value is None else str(value).lower() if isinstance(value, bool) else short_name(str(value))


def shown_settings(config: CellConfig, keys: Iterable[str]) -> dict[str, str]:
    """Give each key's value as text. It is blank where the key has no effect, so as not to name what did not run."""
    flat, idle = settings_by_key(config), {".".join(key) for key in idle_keys(config)}
    return {key: "" if key in idle else _value(flat, key) for key in keys}


def _value(flat: dict[str, Any], key: str) -> str:
    value = flat.get(key)
    return show(value[0] if key == "op.causal" and value and len(value) == 1 else value) or '""'


def _assignments(config: CellConfig, keys: Iterable[str]) -> list[str]:
    flat = settings_by_key(config)
    return [f"{key}={value}" for key, value in shown_settings(config, keys).items() if value and key in flat]


def other_changes(config: CellConfig) -> list[str]:
    """Name what a script's row changes besides its attention."""
    return [change.words() for name, change in Changes(config).by_name.items() if name != BACKEND]


def not_changes(keys: Iterable[str]) -> list[str]:
    """Leave out the keys that the backend's name and `other_changes` cover."""
    return [key for key in keys if key.startswith("options.") or not is_a_change(tuple(key.split(".")))]


def cell_label(config: CellConfig, keys: Iterable[str]) -> str:
    """Name a cell by its backend, its compile mode and `keys`, in which it differs from the other cells."""
    if config.script:  # all of a row's changes, also where no other row is known yet
        return ", ".join([config.attention_name, *other_changes(config), *_assignments(config, not_changes(keys))])
    always = {"attention": config.attention_name, "compile.mode": config.compile.mode}
    return ", ".join([*always.values(), *_assignments(config, [key for key in keys if key not in always])])


def _batch(config: CellConfig, varying: list[str]) -> str:
    data = config.data
    rows = "" if "data.batch_size" in varying else f"{data.batch_size} × "
    grid = config.workload.token_grid
    if data.own:
        return short_name(data.name)
    if grid:
        return f"{rows}({' × '.join(map(str, grid))}) tokens"
    batching = "" if data.batching == "fixed" or "data.batching" in varying else f", {data.batching}"
    return f"{rows}{data.seq_len} tokens{'' if config.op else f' of {data.name}'}{batching}"


def group_title(
    members: list[CellConfig], varying_in_run: list[str], batch: str | None = None, unmeasured: str | None = None
) -> list[str]:
    first, within = members[0], varying_keys(members)
    if first.script:
        return [shlex.join(first.script.filled(first.vars)), *([batch] if batch else [])]
    own = [key for key, value in _chosen(first).items() if key.startswith(("model.", "op.")) and value is not None]
    of_rows = tuple(".".join(key) + "." for key in keys_that_set_apart(first, "compared rows"))
    keys = [key for key in dict.fromkeys([*own, *varying_in_run]) if key not in within and key not in _SAID_ELSEWHERE]
    keys += [key for key in ("data.seq_len",) if first.data.own and key in varying_in_run]
    keys = [key for key in keys if not key.startswith(of_rows)]
    if len(sizes := [key for key in keys if key.startswith("model.args.") and key not in varying_in_run]) > 3:
        keys = [key for key in keys if key not in sizes]  # too many for a title; the report lists them
    return [
        f"{first.workload.title} without {unmeasured}" if unmeasured else first.workload.title,
        *_assignments(first, keys),
        batch or _batch(first, within),
        first.precision,
        *([] if first.trains else [{"both": "forward + backward"}.get(first.pass_, first.pass_)]),
    ]
