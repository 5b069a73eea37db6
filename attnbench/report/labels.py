"""Names cells and groups by what sets them apart."""

import re
from collections.abc import Iterable
from typing import Any

from attnbench.config.schema import CellConfig
from attnbench.models.settings import TransformerSettings, VideoSettings

# A title or a column of their own says these.
_SAID_ELSEWHERE = {"attention", "compile.mode", "model.name", "model.preset", "data.seq_len", "data.name", "precision"}


def printable(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]+", " ", text)


def flat_settings(config: CellConfig) -> dict[str, Any]:
    """By dotted key, without the sizes that the preset implies."""
    flat: dict[str, Any] = {}
    for name, value in config.model_dump(mode="json").items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    if isinstance(model := config.model, TransformerSettings):
        implied = type(model).model_validate({"preset": model.preset}).model_dump(mode="json")
        flat |= {f"model.{key}": None for key, value in implied.items() if flat[f"model.{key}"] == value}
        flat |= {"model.name": model.name, "model.preset": model.preset}
    return flat


def varying_keys(configs: Iterable[CellConfig]) -> list[str]:
    settings = [flat_settings(config) for config in configs]
    keys = dict.fromkeys(key for flat in settings for key in flat)
    return [key for key in keys if any(flat.get(key) != settings[0].get(key) for flat in settings)]


def show(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}: {show(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(show, value)) + "]"
    return "default" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def setting(config: CellConfig, key: str) -> Any:
    section, _, name = key.partition(".")
    value = config.model_dump(mode="json")[section]
    return value.get(name) if name else value


def cell_label(config: CellConfig, keys: Iterable[str]) -> str:
    """`keys` are those in which the cells being told apart differ."""
    extra = [f"{key}={show(setting(config, key))}" for key in keys if key not in ("attention", "compile.mode")]
    return ", ".join([config.attention, config.compile.mode, *extra])


def group_title(members: list[CellConfig], varying_in_run: Iterable[str]) -> str:
    first, within = members[0], varying_keys(members)
    model, data = first.model, first.data
    rows = "" if "data.batch_size" in within else f"{data.batch_size} × "
    batching = "" if data.batching == "fixed" or "data.batching" in within else f", {data.batching}"
    content = f"{data.seq_len} tokens of {data.name}"
    if isinstance(model, VideoSettings):
        content = f"({' × '.join(map(str, model.grid))}) tokens"
    own = {key: value for key, value in flat_settings(first).items() if key.startswith("model.") and value is not None}
    keys = dict.fromkeys([*own, *varying_in_run])
    keys = {
        key: None
        for key in keys
        if key not in {*within, *_SAID_ELSEWHERE, "data.batch_size", "data.batching", "model.grid"}
    }
    return " · ".join(
        [
            f"{model.name}-{model.preset}",
            *(f"{key}={show(setting(first, key))}" for key in keys if not key.startswith("compile.")),
            f"{rows}{content}{batching}",
            first.precision,
        ]
    )
