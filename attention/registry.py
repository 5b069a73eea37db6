"""Backends by name: the built-in ones, users' own, and those of installed packages."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib import import_module
from importlib.metadata import entry_points
from typing import TypeVar

from torch import Tensor

from attnbench.attention.backend import Backend, Limits, Plan, UnavailableError
from attnbench.attention.bypass import call_plugin
from attnbench.attention.catalog import BUILT_IN, ENTRY_POINT_GROUP, unknown_backend
from attnbench.attention.layout import varlen
from attnbench.attention.layout.masks import dense_mask
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import FEATURES, Problem

Function = TypeVar("Function", bound=Callable[[Tensor, Tensor, Tensor, Plan], Tensor])

_registered: dict[str, Backend] = {}


class FunctionBackend(Backend):
    def __init__(self, name: str, function: Callable[[Tensor, Tensor, Tensor, Plan], Tensor], limits: Limits) -> None:
        self.name, self.function, self.limits = name, function, limits
        self.summary = (function.__doc__ or "a plugin").strip().partition("\n")[0]

    def refuse(self, problem: Problem) -> list[str]:
        if problem.pattern.bias == "constant" and "bias" not in self.limits.features:
            return ["this mask is additive and comes as plan.bias, so `supports` must name `bias` too"]
        return []

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        if lengths.batching != "fixed":
            plan = varlen.planned(plan, lengths, problem.device)
        beyond_causal = problem.features & {"window", "padded", "packed", "neighborhood", "mask"}
        if problem.padded_keys or (beyond_causal and "mask" in self.limits.features):
            plan = replace(plan, mask=dense_mask(problem.pattern, lengths, problem.device))
        return plan

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        return call_plugin(self.function, q, k, v, plan)


def register(name: str, *, supports: Iterable[str] = (), only: str | None = None) -> Callable[[Function], Function]:
    """Make `function(q, k, v, plan)` a backend.

    `supports` names what it does beyond plain, full softmax attention; anything else is refused. `only` names the one
    feature that it cannot do without.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name == "all":
        raise ValueError(f'a backend name is made of a-z, 0-9 and _, and is not "all"; got {name!r}')
    if only is not None and not isinstance(only, str):
        (only,) = only  # written like `supports`, as a set of one
    features = ({supports} if isinstance(supports, str) else set(supports)) | ({only} if only else set())
    if unknown := features - FEATURES.keys():
        raise ValueError(f'backend "{name}" names unknown features {sorted(unknown)}; there are {list(FEATURES)}')

    def add(function: Function) -> Function:
        if name in BUILT_IN or name in _registered:
            raise ValueError(f'there already is a backend named "{name}"')
        _registered[name] = FunctionBackend(name, function, Limits({"cpu": features, "cuda": features}, only))
        return function

    return add


def backend_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names), *_registered]))


def get_backend(name: str) -> Backend:
    if name in BUILT_IN:
        backends: list[Backend] = import_module(f"attnbench.attention.backends.{BUILT_IN[name]}").BACKENDS
        return next(backend for backend in backends if backend.name == name)
    if name not in _registered:
        _load_entry_point(name)
    return _registered[name]


def _load_entry_point(name: str) -> None:
    entry = next(iter(entry_points(group=ENTRY_POINT_GROUP, name=name)), None)
    if entry is None:
        raise ValueError(unknown_backend(name, backend_names()))
    try:
        entry.load()
    except Exception as error:
        raise UnavailableError("broken", f"{entry.value} does not load ({type(error).__name__}: {error})") from error
    if name not in _registered:
        raise UnavailableError("broken", f'{entry.value} loads, but does not register a backend named "{name}"')
