"""Where `fit` starts from, and what it exports."""

from pathlib import Path
from typing import Any

from torch import Tensor

from attnbench.config.subjects import HfSettings
from attnbench.errors import InputError
from attnbench.models import pretrained
from attnbench.models.settings import GPT2Settings, T5Settings
from attnbench.training import checkpoint
from attnbench.training.subject import Subject


def start_from(source: str, subject: Subject) -> None:
    """A checkpoint of ours, or for GPT-2 and T5 a hub name or a folder of transformers'."""
    settings, module = subject.config.model, subject.module
    if Path(source).is_file():
        checkpoint.load_into(module, source, "train.init")
        return
    if not isinstance(settings, GPT2Settings | T5Settings):
        raise InputError(
            f"train.init: {source} is no checkpoint file. Only gpt2 and t5 take transformers' weights here"
        )
    try:
        pretrained.copy_from(source, module)
    except (OSError, ValueError) as error:
        raise InputError(f"train.init: {str(error).splitlines()[0]}") from error


def require_exportable(subject: Subject) -> None:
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
