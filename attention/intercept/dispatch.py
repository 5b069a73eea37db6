"""Decides where this process's calls to a library's attention go: to the real function, or to a router.

A model calls `flash_attn_func(q, k, v, causal=True)`:
1. `replace_functions` has put a stand-in under that name, which calls `dispatch`.
2. A plugin's own call, or one on fake or empty tensors, goes straight to the real function.
3. An eager call goes to the observer, if one is set. A call that is being compiled is noted in `traced_graphs`.
4. `forward` calls the real function if no router is set. Otherwise it calls the library's route, here in
   flash_calls.py, which turns the arguments into a Pattern for the router.
5. In a script, a call that is not trained and that the backend refuses goes to the real function (left_calls.py).
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnbench.attention.bypass import REDIRECTION
from attnbench.attention.compat import FakeTensor, compile_id, comptime
from attnbench.attention.intercept.left_calls import WhenLeft, graph_is_marked
from attnbench.attention.intercept.router import Router

Route = Callable[..., Any]  # a library's function, with a router as its first argument
Observer = Callable[[Route, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_DROPOUT_NAMES = ("dropout_p", "p")  # flash-attn's and xformers'


class _Target:
    """Where calls go. It is an instance, since torch 2.11 does not recompile when a class's attribute changes."""

    def __init__(self) -> None:
        self.router: Router | None = None
        self.observer: Observer | None = None
        self.label = ""


_TARGET = _Target()


class Traced(NamedTuple):
    """A graph that was compiled with an attention call in it."""

    label: str
    compile_id: str  # as the profiler names the graph
    shape: tuple[int, ...] | None  # of the call's first argument, unless it can change
    trains: bool


traced_graphs: set[Traced] = set()


def redirect_to(router: Router | None, label: str = "") -> None:
    """Send this process's attention calls to `router`, or with None to the real functions.

    Compiled code keeps a graph for each `label`.
    """
    _TARGET.router, _TARGET.label, REDIRECTION.active = router, label, router is not None


def observe_with(observer: Observer | None) -> Observer | None:
    """Hand each call that is not compiled to `observer`, which stands in for `forward`. Return the one before it."""
    before, _TARGET.observer = _TARGET.observer, observer
    return before


def _note_graph(context: Any) -> None:
    tensors = [x for x in context.get_local("first").as_proxy() if isinstance(x, torch.fx.Proxy)]
    sizes = [size for x in tensors for size in getattr(x.node.meta["example_value"], "shape", ())]
    shape = None if any(isinstance(size, torch.SymInt) for size in sizes) else tuple(sizes)
    traced_graphs.add(Traced(_TARGET.label, compile_id(), shape, torch.is_grad_enabled()))


def _while_tracing(first: tuple[Any, ...]) -> None:
    comptime(_note_graph)


def note_graph(first: tuple[Any, ...]) -> None:
    """Called in code that is being compiled, with a call's first argument or with none."""
    if _TARGET.label != "":
        _while_tracing(first)


def _is_only_described(first: Any) -> bool:
    """Whether an eager call is no part of a training, but of an export, a trace or a pass that finds shapes."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return True
    return not isinstance(first, Tensor) or isinstance(first, FakeTensor) or first.is_meta or not first.numel()


def dispatch(route: Route, original: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """What every stand-in does with its call."""
    if REDIRECTION.inside_plugin:
        return original(*arguments, **named)
    if not torch.compiler.is_dynamo_compiling() and _is_only_described([*arguments, *named.values()][0]):
        return original(*arguments, **named)
    if not torch.compiler.is_compiling():
        return (_TARGET.observer or forward)(route, original, arguments, named)
    note_graph(arguments[:1])
    if not torch.is_grad_enabled() and graph_is_marked():
        return original(*arguments, **named)
    return forward(route, original, arguments, named)


def forward(route: Route, original: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
    """Make a call where it is redirected to."""
    router = _TARGET.router
    return original(*arguments, **named) if router is None else route(router, *arguments, **named)


def forward_or_leave(
    route: Route, original: Callable[..., Any], arguments: tuple[Any, ...], named: dict[str, Any], when_left: WhenLeft
) -> Any:
    """Make a script's eager call. It keeps its own attention if the backend refuses it."""
    if not _TARGET.router or not _TARGET.router.left:
        return forward(route, original, arguments, named)
    redirected = partial(forward, route, original, arguments, named)
    return _TARGET.router.left.attempt(redirected, partial(original, *arguments, **named), when_left)


def stand_in(route: Route, original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)
    rates = tuple((place, name) for place, name in enumerate(signature.parameters) if name in _DROPOUT_NAMES)

    def function(*arguments: Any, **named: Any) -> Any:
        for place, name in rates if REDIRECTION.without_dropout else ():
            if len(arguments) > place:
                arguments = (*arguments[:place], 0.0, *arguments[place + 1 :])
            elif name in named:
                named[name] = 0.0
        return dispatch(route, original, arguments, named)

    function.original = original  # type: ignore[attr-defined]
    function.__signature__ = signature  # type: ignore[attr-defined]  # transformers reads it
    return function


def replace_functions(
    names: Iterable[str], route_for: Callable[[str, Callable[..., Any]], Route], module: ModuleType
) -> None:
    """Put stand-ins in the place of a module's functions, and of the copies that its packages have made already."""
    parts = module.__name__.split(".")
    homes = [module, *(sys.modules.get(".".join(parts[:depth])) for depth in range(1, len(parts)))]
    for name in names:
        original = vars(module).get(name)
        if original and not hasattr(original, "original"):
            replacement = stand_in(route_for(name, original), original)
            for home in homes:
                if home and vars(home).get(name) is original:
                    setattr(home, name, replacement)
