"""Where `fit` starts from, and what it exports."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor

from attnbench.config.schema import CellConfig
from attnbench.config.secrets import hidden, stored_form
from attnbench.config.workloads import HfSettings, short_name
from attnbench.data.corpus import load_tokenizer
from attnbench.errors import InputError
from attnbench.fit import checkpoint, pretrained
from attnbench.models.settings import GPT2Settings, T5Settings
from attnbench.processes.messages import CellJob
from attnbench.redaction import secrets_in_tree
from attnbench.workloads.model import ModelWorkload
from attnbench.workloads.set_up import set_up

# The weights' shapes say these, whether they were written out or implied.
_IN_THE_SHAPES = ("model.preset", "model.kv_heads", "model.mlp_width")
_SAME_FUNCTION = ("model.dropout", "model.redraw_interval")
_TRAINING = ("lr", "accumulate", "clip", "seed", "warmup")


class Origin:
    """How the settings that a checkpoint was trained with differ from a cell's."""

    def __init__(self, stored: dict[str, Any], config: CellConfig) -> None:
        before, now = _by_key(hidden(stored, [config], secrets_in_tree(stored))), _by_key(stored_form(config))
        self._was = {key: value for key, value in before.items() if now.get(key, value) != value}
        self.changed = [key for key in self._was if key not in _IN_THE_SHAPES]
        self.of_the_model = [key for key in self.changed if key.startswith("model.")]
        self.of_the_shapes = [key for key in self._was if key.startswith("model.") or key == "data.seq_len"]
        # What a foreign model's arguments do cannot be known.
        self.of_the_function = [k for k in self.of_the_model if k not in _SAME_FUNCTION and not config.is_intercepted]

    def had(self, keys: Iterable[str]) -> str:
        return " ".join(f"{key}={_as_typed(self._was[key])}" for key in keys)


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ": "))


def _by_key(config: dict[str, Any]) -> dict[str, Any]:
    flat = {f"{section}.{key}": value for section in ("model", "data") for key, value in config[section].items()}
    flat |= {f"train.{key}": config["train"][key] for key in _TRAINING}
    flat |= {key: config[key] for key in ("precision", "devices")}
    # A checkpoint may have moved to a machine with other folders.
    return {key: short_name(value) if isinstance(value, str) else value for key, value in flat.items()}


def start(workload: ModelWorkload, own_checkpoint: Path | None = None) -> tuple[dict[str, Any] | None, list[str]]:
    """Give the model its first weights. Return the rest of a checkpoint to go on from, if there is one, and notes.

    Raises InputError if it cannot start, or cannot be exported at the end.
    """
    settings = workload.config.train
    if settings.export:
        _require_exportable(workload)
    if source := own_checkpoint or settings.resume:
        stored, origin = _load(source, workload, "train.resume")
        if origin.of_the_function:
            raise InputError(
                f"it was trained with {origin.had(origin.of_the_function)}. "
                "Set that, or give its weights to another function with train.init",
                key="train.resume",
            )
        note = f"train.resume: the steps up to {stored['step']} had {origin.had(origin.changed)}."
        return stored, [note] if origin.changed else []
    if settings.init and Path(settings.init).is_file():
        _, origin = _load(settings.init, workload, "train.init")
        note = f"train.init: these weights were trained with {origin.had(origin.of_the_model)}."
        return None, [note] if origin.of_the_model else []
    return None, _from_transformers(settings.init, workload) if settings.init else []


def _load(file: str | Path, workload: ModelWorkload, key: str) -> tuple[dict[str, Any], Origin]:
    """Gives the model its weights, and returns the rest. `key` is the setting that names the file."""
    try:
        stored = checkpoint.load(file)
    except InputError as error:
        raise InputError(str(error), key=key) from error
    tensors, origin = stored.pop("model"), Origin(stored["config"], workload.config)
    if mismatch := checkpoint.mismatch(workload.module, tensors):
        hint = f". It has {origin.had(origin.of_the_shapes)}" if origin.of_the_shapes else ""
        raise InputError(f"it holds another model: {mismatch}{hint}", key=key)
    workload.module.load_state_dict(tensors)
    return stored, origin


def _from_transformers(source: str, workload: ModelWorkload) -> list[str]:
    """Load the weights of a hub name or a folder, and return notes on them."""
    settings, module = workload.config.model, workload.module
    if not isinstance(settings, GPT2Settings | T5Settings):
        raise InputError(
            f"{source} is no checkpoint file. Only gpt2 and t5 take transformers' weights here", key="train.init"
        )
    try:
        pretrained.copy_from(source, module)
    except (OSError, ValueError) as error:
        raise InputError(f"{str(error).splitlines()[0]}", key="train.init") from error
    return _notes_on_positions(source, workload) if isinstance(settings, GPT2Settings) else []


def _notes_on_positions(source: str, workload: ModelWorkload) -> list[str]:
    from transformers import GPT2Config

    theirs = GPT2Config.from_pretrained(source).n_positions
    ours, used = len(workload.module.get_parameter("positions.weight")), workload.config.data.seq_len or 0
    has = f"train.init: {source} has {theirs} positions"
    if theirs < used:
        return [f"{has} and data.seq_len is {used}, so the other {used - theirs} start untrained."]
    if theirs > ours:
        return [f"{has}, and this model keeps the first {ours}. A longer data.seq_len keeps more."]
    return []


def _tokenizer(workload: ModelWorkload) -> Any:
    name = workload.config.data.tokenizer
    return None if name == "bytes" else load_tokenizer(name)


def _require_exportable(workload: ModelWorkload) -> None:
    _tokenizer(workload)  # a resumed run reads its cached tokens without it
    if isinstance(workload.config.model, HfSettings):
        if workload.config.model.lora is not None:
            raise InputError(
                "transformers' format has no place for adapters. The checkpoint holds them", key="train.export"
            )
        return
    try:
        pretrained.their_config(workload.module)
    except ValueError as error:
        raise InputError(str(error), key="train.export") from error


def export(workload: ModelWorkload, weights: dict[str, Tensor], folder: Path) -> None:
    theirs: Any = workload.module
    tokenizer = _tokenizer(workload)
    if isinstance(workload.config.model, HfSettings):
        theirs.save_pretrained(folder, state_dict=weights if workload.config.strategy == "fsdp" else None)
    else:
        theirs = pretrained.to_transformers(workload.module, weights)
        for config in (theirs.config, getattr(theirs, "generation_config", None)):
            if tokenizer is not None and config is not None:
                config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        theirs.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def try_start(job: CellJob) -> list[str]:
    """Load the weights that `fit` starts from, so that their errors come before any work. Returns notes."""
    workload = set_up(job)
    assert isinstance(workload, ModelWorkload)
    return start(workload)[1]
