"""Where `fit` starts from, and what it exports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from attnbench.config.subjects import HfSettings
from attnbench.errors import InputError
from attnbench.models import pretrained
from attnbench.models.settings import GPT2Settings, T5Settings
from attnbench.training import checkpoint
from attnbench.training.subject import Subject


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
        return Start(checkpoint.load_into(subject.module, source, "train.resume"))
    return Start(notes=_init_from(settings.init, subject)) if settings.init else Start()


def _init_from(source: str, subject: Subject) -> tuple[str, ...]:
    """A checkpoint of ours, or for GPT-2 and T5 a hub name or a folder of transformers'. Returns notes."""
    settings, module = subject.config.model, subject.module
    if Path(source).is_file():
        checkpoint.load_into(module, source, "train.init")
        return ()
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


def _require_exportable(subject: Subject) -> None:
    settings = subject.config.model
    if isinstance(settings, HfSettings):
        return
    try:
        pretrained.their_config(subject.module)
    except ValueError as error:
        raise InputError(f"train.export: {error}") from error


def export(subject: Subject, weights: dict[str, Tensor], folder: Path) -> None:
    theirs: Any = subject.module
    if isinstance(subject.config.model, HfSettings):
        theirs.save_pretrained(folder, state_dict=weights if subject.config.strategy == "fsdp" else None)
    else:
        pretrained.to_transformers(subject.module, weights).save_pretrained(folder)
