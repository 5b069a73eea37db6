"""Where redirected calls go, and how a backend gets past the redirection."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

if TYPE_CHECKING:
    from attnbench.attention.intercept.router import Router


class Target:
    router: "Router | None" = None
    inside_plugin = False


TARGET = Target()


def router_in_charge() -> "Router | None":
    return None if TARGET.inside_plugin else TARGET.router


def unredirected(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return getattr(function, "original", function)


def call_plugin(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """A plugin's own calls to SDPA or flash-attn are meant for the real ones."""
    if TARGET.router is None:
        return function(*arguments)
    TARGET.inside_plugin = True
    try:
        return function(*arguments)
    finally:
        TARGET.inside_plugin = False
