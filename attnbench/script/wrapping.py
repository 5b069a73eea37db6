"""Lets attnbench see a script's calls to a function."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Replace a function with `around(function, *its arguments)`, which no compiler looks into."""
    original = getattr(owner, name)

    @wraps(original)
    def wrapped(*arguments: Any, **named: Any) -> Any:
        return around(original, *arguments, **named)

    setattr(owner, name, torch.compiler.disable(wrapped))
