"""Where `fit` starts from, and what it exports."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from attnbench.config.schema import CellConfig
from attnbench.config.workloads import HfSettings, short_name
from attnbench.data.corpus import load_tokenizer
from attnbench.errors import InputError
from attnbench.fit import checkpoint, pretrained
from attnbench.models.settings import GPT2Settings, T5Settings
from attnbench.workloads.model import Subject

# The weights' shapes say these, whether they were written out or implied.
_IN_THE_SHAPES = ("model.preset", "model.kv_heads", "model.mlp_width")
_SAME_FUNCTION = ("model.dropout", "model.redraw_interval")
_TRAINING = ("lr", "accumulate", "clip", "seed", "warmup")


class Origin:
    def __init__(self, stored: dict[str, Any], config: CellConfig) -> None:
        before, now = _by_key(stored), _by_key(config.model_dump(mode="json"))
        self._was = {key: value for key, value in before.items() if now.get(key, value) != value}
        self.changed = [key for key in self._was if key not in _IN_THE_SHAPES]
        self.of_the_model = [key for key in self.changed if key.startswith("model.")]
        self.of_the_shapes = [key for key in self._was if key.startswith("model.") or key == "data.seq_len"]
        # What a foreign model's arguments do cannot be known.
        self.of_the_function = [k for k in self.of_the_model if k not in _SAME_FUNCTION and not config.is_foreign]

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


@dataclass(frozen=True)
class Start:
    stored: dict[str, Any] | None = None  # a checkpoint to go on from, less its weights
    notes: tuple[str, ...] = ()


def start(subject: Subject, own_checkpoint: Path | None = None) -> Start:
    """Gives the model its first weights. Raises InputError if it cannot start, or cannot be exported at the end."""
    settings = subject.config.train
    if settings.export:
        _require_exportable(subject)
    if source := own_checkpoint or settings.resume:
        return _resumed(source, subject)
    if settings.init and Path(settings.init).is_file():
        _, origin = _load(settings.init, subject, "train.init")
        note = f"train.init: these weights were trained with {origin.had(origin.of_the_model)}."
        return Start(notes=(note,) if origin.of_the_model else ())
    return Start(notes=_from_transformers(settings.init, subject)) if settings.init else Start()


def _resumed(source: str | Path, subject: Subject) -> Start:
    stored, origin = _load(source, subject, "train.resume")
    if origin.of_the_function:
        raise InputError(
            f"train.resume: it was trained with {origin.had(origin.of_the_function)}. "
            "Set that, or give its weights to another function with train.init"
        )
    note = f"train.resume: the steps up to {stored['step']} had {origin.had(origin.changed)}."
    return Start(stored, (note,) if origin.changed else ())


def _load(file: str | Path, subject: Subject, key: str) -> tuple[dict[str, Any], Origin]:
    """Gives the model its weights, and returns the rest. `key` is the setting that names the file."""
    try:
        stored = checkpoint.load(file)
    except InputError as error:
        raise InputError(f"{key}: {error}") from error
    tensors, origin = stored.pop("model"), Origin(stored["config"], subject.config)
    if mismatch := checkpoint.mismatch(subject.module, tensors):
        hint = f". It has {origin.had(origin.of_the_shapes)}" if origin.of_the_shapes else ""
        raise InputError(f"{key}: it holds another model: {mismatch}{hint}")
    subject.module.load_state_dict(tensors)
    return stored, origin


def _from_transformers(source: str, subject: Subject) -> tuple[str, ...]:
    """From a hub name or a folder. Returns notes."""
    settings, module = subject.config.model, subject.module
    if not isinstance(settings, GPT2Settings | T5Settings):
        raise InputError(
            f"train.init: {source} is no checkpoint file. Only gpt2 and t5 take transformers' weights here"
        )
    try:
        pretrained.copy_from(source, module)
    except (OSError, ValueError) as error:
        raise InputError(f"train.init: {str(error).splitlines()[0]}") from error
    return _notes_on_positions(source, subject) if isinstance(settings, GPT2Settings) else ()


def _notes_on_positions(source: str, subject: Subject) -> tuple[str, ...]:
    from transformers import GPT2Config

    theirs = GPT2Config.from_pretrained(source).n_positions
    ours, used = len(subject.module.get_parameter("positions.weight")), subject.config.data.seq_len or 0
    has = f"train.init: {source} has {theirs} positions"
    if theirs < used:
        return (f"{has} and data.seq_len is {used}, so the other {used - theirs} start untrained.",)
    if theirs > ours:
        return (f"{has}, and this model keeps the first {ours}. A longer data.seq_len keeps more.",)
    return ()


def _tokenizer(subject: Subject) -> Any:
    name = subject.config.data.tokenizer
    return None if name == "bytes" else load_tokenizer(name)


def _require_exportable(subject: Subject) -> None:
    _tokenizer(subject)  # a resumed run reads its cached tokens without it
    if isinstance(subject.config.model, HfSettings):
        return
    try:
        pretrained.their_config(subject.module)
    except ValueError as error:
        raise InputError(f"train.export: {error}") from error


def export(subject: Subject, weights: dict[str, Tensor], folder: Path) -> None:
    theirs: Any = subject.module
    tokenizer = _tokenizer(subject)
    if isinstance(subject.config.model, HfSettings):
        theirs.save_pretrained(folder, state_dict=weights if subject.config.strategy == "fsdp" else None)
    else:
        theirs = pretrained.to_transformers(subject.module, weights)
        for config in (theirs.config, getattr(theirs, "generation_config", None)):
            if tokenizer is not None and config is not None:
                config.bos_token_id, config.eos_token_id = tokenizer.bos_token_id, tokenizer.eos_token_id
        theirs.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
