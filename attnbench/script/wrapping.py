"""The two ways in which attnbench sees what a script does: from around a function, and from the stack."""

import sys
from collections.abc import Callable, Iterator
from functools import wraps
from types import FrameType
from typing import Any

import torch


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a function with `around(function, *its arguments)`, which no compiler looks into."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*arguments: Any, **named: Any) -> Any:
        return around(original, *arguments, **named)

    setattr(owner, name, torch.compiler.disable(wrapped))


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back
