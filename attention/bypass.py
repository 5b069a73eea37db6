"""How a backend gets past the redirection of SDPA and flash-attn, to the real functions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


class Redirection:
    def __init__(self) -> None:
        # As a class's attributes, the first assignment would make compiled code start again.
        self.active = self.inside_plugin = self.without_dropout = False


REDIRECTION = Redirection()


def unredirected(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return getattr(function, "original", function)


def call_plugin(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Call a plugin with redirection off, since its own calls to SDPA or flash-attn are meant for the real ones."""
    if not REDIRECTION.active:
        return function(*arguments)
    REDIRECTION.inside_plugin = True
    try:
        return function(*arguments)
    finally:
        REDIRECTION.inside_plugin = False
