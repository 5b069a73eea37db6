"""A checkpoint: tensors and plain values only, under names that no backend, compile mode or strategy changes."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from attnbench.atomic import replacing
from attnbench.errors import InputError
from attnbench.results.older_files import checkpoint_from

FORMAT = 1


def save(contents: dict[str, Any], file: Path) -> None:
    try:
        with replacing(file) as stream:
            torch.save({"attnbench_format": FORMAT} | contents, stream)
    except (OSError, RuntimeError) as error:  # torch's writer wraps the system's error
        cause = error.strerror if isinstance(error, OSError) else "the disk may be full"
        raise InputError(f"cannot write {file}: {cause}. The checkpoint before it is intact") from error


def load(file: str | Path) -> dict[str, Any]:
    if Path(file).is_dir():
        raise InputError(f"{file} is a folder. Name a checkpoint.pt, which `fit` writes below its training/")
    try:
        contents = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(f"{file} holds more than tensors and plain values, so it is not opened") from None
    except (OSError, RuntimeError) as error:
        raise InputError(f"cannot read {file}: {str(error).splitlines()[0]}") from error
    version = contents.get("attnbench_format") if isinstance(contents, dict) else None
    if type(version) is not int:
        raise InputError(f"{file} is no attnbench checkpoint")
    if version > FORMAT:
        raise InputError(f"{file} has format {version}, and this attnbench reads up to {FORMAT}. Upgrade it")
    return checkpoint_from(contents)


def mismatch(module: nn.Module, stored: dict[str, Tensor]) -> str | None:
    """The first tensor that does not fit."""
    ours = module.state_dict()
    for name in sorted(stored.keys() | ours.keys()):
        shapes = [list(tensors[name].shape) if name in tensors else "absent" for tensors in (stored, ours)]
        if shapes[0] != shapes[1]:
            return f"{name} is {shapes[0]} there, and {shapes[1]} here"
    return None
