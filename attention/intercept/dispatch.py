"""Where this process's calls to a library's attention go: to the real function, or to a router."""

import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch._dynamo.comptime import comptime

from attnbench.attention.bypass import REDIRECTION
from attnbench.attention.intercept.router import Router

Route = Callable[..., Any]  # a library's function, with a router as its first argument
Observer = Callable[[Route, Callable[..., Any], tuple[Any, ...], dict[str, Any]], None]


class _Target:
    """Compiled code is guarded on these as attributes of an instance. On those of a class, torch 2.11 sets no guard."""

    def __init__(self) -> None:
        self.router: Router | None = None
        self.observer: Observer | None = None
        self.label = ""


_TARGET = _Target()
_traced_labels: set[str] = set()


def redirect_to(router: Router | None, label: str = "") -> None:
    """Send this process's attention calls to `router`, or with None to the real functions.

    Compiled code keeps a graph for each `label`.
    """
    _TARGET.router, _TARGET.label, REDIRECTION.active = router, label, router is not None


def observe_with(observer: Observer | None) -> None:
    """Show each call that is not compiled to `observer`, with its route and the real function, before it is made."""
    _TARGET.observer = observer


def was_traced(label: str) -> bool:
    """Whether a graph has been compiled with an attention call under this label."""
    return label in _traced_labels


def _note_label(context: Any) -> None:
    _traced_labels.add(_TARGET.label)


def dispatch(route: Route, original: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """What every stand-in does with its call."""
    if REDIRECTION.inside_plugin:
        return original(*arguments, **named)
    if not torch.compiler.is_compiling():
        if _TARGET.observer is not None:
            _TARGET.observer(route, original, arguments, named)
    elif _TARGET.label != "":
        comptime(_note_label)
    router = _TARGET.router
    return original(*arguments, **named) if router is None else route(router, *arguments, **named)


def stand_in(route: Route, original: Callable[..., Any]) -> Callable[..., Any]:
    def function(*arguments: Any, **named: Any) -> Any:
        return dispatch(route, original, arguments, named)

    function.original = original  # type: ignore[attr-defined]
    function.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]  # transformers reads it
    return function


def replace_functions(routes: Mapping[str, Route], module: ModuleType) -> None:
    """Put stand-ins in the place of a module's functions, and of the copies that its packages have made already."""
    parts = module.__name__.split(".")
    homes = [module, *(sys.modules.get(".".join(parts[:depth])) for depth in range(1, len(parts)))]
    for name, route in routes.items():
        original = vars(module).get(name)
        if original and not hasattr(original, "original"):
            replacement = stand_in(route, original)
            for home in homes:
                if home and vars(home).get(name) is original:
                    setattr(home, name, replacement)
