"""What makes two cells the same cell, or members of one group."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from attnbench.attention.catalog import AS_IS
from attnbench.config.data import TOKEN_FORMATS, DataSettings, format_by_suffix
from attnbench.config.roles import changes_in, keys_that_set_apart, settings_of_changes
from attnbench.config.schema import BACKEND, CellConfig, TrainSettings
from attnbench.config.secrets import hidden
from attnbench.config.workloads import OWN_ATTENTION, HfSettings
from attnbench.redaction import unnamed
from attnbench.settings import Key, without


def cell_id(config: CellConfig, folder: Path) -> str:
    """Hash the settings without their secrets, so that the id gives none away and outlasts a renewed token."""
    return digest(hidden(settings_in_id(config, folder), [config]))


def group_id(config: CellConfig, folder: Path) -> str:
    """Give an id that is equal for cells that train the same function on the same data in the same precision."""
    settings = hidden(settings_in_id(config, folder), [config])
    settings = without(settings, keys_that_set_apart(config, "rows", "compared rows"))
    for section in ("train", "data"):  # they are part of the id even where they are empty
        settings.setdefault(section, {})
    if config.data.batching != "fixed":
        settings["data"]["batching"] = "documents"
    return digest(settings)


def settings_in_id(config: CellConfig, folder: Path) -> dict[str, Any]:
    """Leave out the defaults, so that a new key changes no id, and count paths from the config's folder."""
    settings = _normalised(config, config.model_dump(mode="json", exclude_defaults=True))
    for section, key, path in absolute_paths(settings):
        settings[section][key] = os.path.relpath(path, folder)
    return settings


def whole_settings(config: CellConfig) -> dict[str, Any]:
    """Give every setting that has an effect on this cell, whether or not it is a default."""
    return _normalised(config, without(config.model_dump(mode="json"), idle_keys(config)))


def _normalised(config: CellConfig, settings: dict[str, Any]) -> dict[str, Any]:
    settings = without(settings, keys_that_set_apart(config, "nothing"))
    if config.script:  # a change counts even at its key's default, since the script's own value may be another
        settings |= settings_of_changes(config, set(changes_in(config)) - {BACKEND})
    if isinstance(config.attention, dict):
        settings["attention"] = config.attention_name  # the order of its keys counts
    if config.model:
        settings["model"] |= {"name": settings["model"].get("name", config.model.name)}
        settings["model"].pop("preset", None)
    return settings


def absolute_paths(settings: dict[str, Any]) -> list[tuple[str, str, str]]:
    """List each path with its section and its key."""
    return [
        (section, key, value)
        for section in ("model", "op", "data", "train", "script")
        for key, value in (settings.get(section) or {}).items()
        if isinstance(value, str) and Path(value).is_absolute()
    ]


def digest(settings: dict[str, Any]) -> str:
    return hashlib.sha256(unnamed(json.dumps(settings, sort_keys=True)).encode()).hexdigest()[:12]


def idle_keys(config: CellConfig) -> dict[Key, str]:
    """Map each key that can have no effect on this cell to the reason."""
    idle: dict[Key, str] = {}
    if not config.compile.enabled:
        idle |= {("compile", key): "no cell is compiled" for key in ("fullgraph", "dynamic", "scope", "options")}
    elif config.compile.mode == "aot_eager":
        idle["compile", "options"] = "aot_eager does not use Inductor"
    if config.script:
        return idle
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
