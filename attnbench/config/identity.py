"""What makes two cells the same cell, or members of one group."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from attnbench.attention.catalog import AS_IS
from attnbench.config.data import TOKEN_FORMATS, DataSettings, format_by_suffix
from attnbench.config.roles import changes_in, keys_that_set_apart, settings_of_changes
from attnbench.config.schema import BACKEND, CellConfig, TileSettings, TrainSettings, tile_option
from attnbench.config.secrets import hidden
from attnbench.config.workloads import OWN_ATTENTION, HfSettings
from attnbench.redaction import unnamed
from attnbench.settings import Key, without


def cell_id(config: CellConfig, folder: Path) -> str:
    """Hash the settings without their secrets, so that the id gives none away and outlasts a renewed token."""
    return _digest(hidden(_settings(config, folder), [config]))


def differ_in_a_secret(a: CellConfig, b: CellConfig, folder: Path) -> bool:
    """Say whether two cells with one id are two cells all the same."""
    return _settings(a, folder) != _settings(b, folder)


def ids_without_secrets(config: CellConfig, stored_id: str) -> tuple[str, str] | None:
    """Give the ids of a stored cell and its group anew, if an earlier release hashed a secret into them."""
    settings = _settings(config, root := Path(os.sep))
    if hidden(settings, [config]) == settings:
        return None
    # The results do not name the config's folder, from which paths count. It is the one that gives the stored id.
    # Only its place relative to those paths matters, so any name will do for a folder beside them.
    paths = [Path(value) for _, _, value in _absolute_paths(config.model_dump(mode="json"))]
    folders = (above.joinpath(*"?" * depth) for depth in range(16) for path in paths for above in (path, *path.parents))
    folder = next((each for each in folders if _digest(_settings(config, each)) == stored_id), root)
    return cell_id(config, folder), group_id(config, folder)


def group_id(config: CellConfig, folder: Path) -> str:
    """Equal for cells that train the same function on the same data in the same precision."""
    settings = hidden(_settings(config, folder), [config])
    settings = {"train": {}, "data": {}} | without(settings, keys_that_set_apart(config, "rows", "compared rows"))
    if config.data.batching != "fixed":
        settings["data"]["batching"] = "documents"
    return _digest(settings)


def _settings(config: CellConfig, folder: Path) -> dict[str, Any]:
    # Without defaults, so that a key added by a later release changes no id. Paths count from the config's folder.
    settings = without(config.model_dump(mode="json", exclude_defaults=True), keys_that_set_apart(config, "nothing"))
    if config.script:  # a change counts even at its key's default, since the script's own value may be another
        settings |= settings_of_changes(config, set(changes_in(config)) - {BACKEND})
    for section, key, path in _absolute_paths(settings):
        settings[section][key] = os.path.relpath(path, folder)
    if isinstance(config.attention, dict):
        settings["attention"] = config.attention_name  # the order of its keys counts
    if config.model:
        settings["model"] |= {"name": settings["model"].get("name", config.model.name)}
        settings["model"].pop("preset", None)
    return settings


def _absolute_paths(settings: dict[str, Any]) -> list[tuple[str, str, str]]:
    return [
        (section, key, value)
        for section in ("model", "op", "data", "train", "script")
        for key, value in (settings.get(section) or {}).items()
        if isinstance(value, str) and Path(value).is_absolute()
    ]


def _digest(settings: dict[str, Any]) -> str:
    return hashlib.sha256(unnamed(json.dumps(settings, sort_keys=True)).encode()).hexdigest()[:12]


def idle_keys(config: CellConfig, options: Mapping[str, Collection[str]] | None) -> dict[Key, str]:
    """The keys that can have no effect on this cell, and why. `options` are those of each backend, once known."""
    idle: dict[Key, str] = {}
    if config.script:
        return idle
    if not config.compile.enabled:
        idle |= {("compile", key): "no cell is compiled" for key in ("fullgraph", "dynamic", "scope", "options")}
    elif config.compile.mode == "aot_eager":
        idle["compile", "options"] = "aot_eager does not use Inductor"
    if config.data.batching == "fixed":
        idle["data", "lengths"] = "it needs `data.batching: padded` or `packed`"
    idle |= {("data", key): why for key, why in _idle_corpus_keys(config.data).items()}
    if not config.data.own:
        idle["data", "args"] = "it needs `data.name: FILE.py:FUNCTION`"
    if not config.trains:
        keys = [key for key in TrainSettings.model_fields if key not in ("tf32", "seed")]
        idle |= {("train", key): "no optimizer step is timed" for key in keys}
    if config.op:
        idle["compile", "scope"] = "the operator has no blocks"
    section = "op" if config.op else "model"
    idle |= {(section, key): why for key, why in config.workload.idle_keys().items()}
    if isinstance(config.model, HfSettings) and config.attention != AS_IS:
        idle["model", "args", OWN_ATTENTION] = f"it is for attention={AS_IS}"
    for key in TileSettings.model_fields:
        takers = [name for name, taken in (options or {}).items() if tile_option(key) in taken]
        if not config.workload.neighborhood or (options is not None and not set(config.backend_names) & set(takers)):
            idle["tiles", key] = "it needs a neighborhood" + (f", under {' or '.join(takers)}" if takers else "")
    if config.strategy != "ddp":
        idle["train", "unused_weights"] = "it is for DDP"
    if config.precision != "32-true":
        idle["train", "tf32"] = "it needs `precision: 32-true`"
    return idle


def _idle_corpus_keys(data: DataSettings) -> dict[str, str]:
    of_files = ["text_field", "format", "token_bits"]
    if data.name != "text":
        keys = ["tokenizer", "read_limit", *of_files, *([] if data.name == "clips" else ["path"])]
        return dict.fromkeys(keys, "it needs `data.name: text`")
    if data.path is None:
        return dict.fromkeys(of_files, "it needs a file in `data.path`")
    form = data.format or format_by_suffix(Path(data.path))
    idle = dict.fromkeys(["tokenizer", "text_field"] if form in TOKEN_FORMATS else [], "the file is tokenized already")
    return idle | ({} if form in (None, "tokens") else {"token_bits": "it is for flat files of tokens"})
