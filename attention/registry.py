"""Backends by name: the built-in ones, users' own, and those of installed packages."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, TypeVar

from torch import Tensor

from attnbench.attention.backend import Backend, Kernels, Library, Limits, Plan, UnavailableError
from attnbench.attention.backends import varlen
from attnbench.attention.backends.mix import Mix
from attnbench.attention.bypass import call_plugin
from attnbench.attention.catalog import (
    BUILT_IN,
    ENTRY_POINT_GROUP,
    FEATURES,
    RESERVED,
    Option,
    checked_mix,
    unknown_backend,
)
from attnbench.attention.layout.masks import dense_mask
from attnbench.attention.layout.order import Order
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

Function = TypeVar("Function", bound=Callable[[Tensor, Tensor, Tensor, Plan], Tensor])

_registered: dict[str, Backend] = {}


class FunctionBackend(Backend):
    """The backend that `register` makes of a plugin's function."""

    unpads: bool
    own_refuse: Callable[[Problem], Iterable[str]] | None
    own_prepare: Callable[[Plan, Problem, Lengths], Any] | None

    def __init__(self, name: str, function: Callable[[Tensor, Tensor, Tensor, Plan], Tensor]) -> None:
        self.name, self.function = name, function
        self.summary = (function.__doc__ or "a plugin").strip().partition("\n")[0]

    def refuse(self, problem: Problem) -> list[str]:
        if problem.pattern.bias == "constant" and "bias" not in self.limits.features:
            return ["this mask is additive and comes as plan.bias, so `supports` must name `bias` too"]
        reasons = self.own_refuse(problem) if self.own_refuse else None
        return [reasons] if isinstance(reasons, str) else list(reasons or ())

    def builds_dense_mask(self, problem: Problem) -> bool:
        return problem.padded_keys or (problem.needs_mask and "mask" in self.limits.features)

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        return varlen.unpad(lengths, problem.device) if self.unpads else Order()

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        if lengths.batching != "fixed" or problem.pattern.chunk:
            plan = varlen.planned(plan, lengths, problem.device)
        if self.builds_dense_mask(problem):
            plan = replace(plan, mask=dense_mask(problem.pattern, lengths, problem.device, problem.heads))
        return replace(plan, state=self.own_prepare(plan, problem, lengths)) if self.own_prepare else plan

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        return call_plugin(self.function, q, k, v, plan)


def register(
    name: str,
    *,
    supports: Collection[str] | Mapping[str, Collection[str]] = (),
    only: str | None = None,
    half_on_cuda: bool = False,
    max_head_dim: int | None = None,
    head_dim_multiple: int = 1,
    equal_head_dims: bool = False,
    capability: tuple[int, int] = (0, 0),
    newest_capability: tuple[int, int] | None = None,
    library: Library | None = None,
    kernels: Iterable[Kernels] | None = None,
    options: Mapping[str, Option] | None = None,
    computes_in_fp32: bool = False,
    tunes_itself: bool = False,
    fallback_hint: str | None = None,
    unpads: bool = False,
    refuse: Callable[[Problem], Iterable[str]] | None = None,
    prepare: Callable[[Plan, Problem, Lengths], Any] | None = None,
) -> Callable[[Function], Function]:
    """Make `function(q, k, v, plan)` a backend.

    `supports` names what it does beyond plain, full softmax attention, for all devices or for "cpu" and "cuda" each.
    Anything else is refused. The keywords before `library` are the fields of `Limits`, and those up to
    `fallback_hint` are the attributes of `Backend`. With `unpads`, padded batches come as one row without the padding.
    `refuse` gives further reasons against a problem. `prepare` runs outside the graph, and its result is `plan.state`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(f"a backend name is made of a-z, 0-9 and _; got {name!r}")
    if not isinstance(only, str | None):
        raise ValueError(f'backend "{name}": `only` is one feature, as in only="linear"; got {only!r}')
    features = _features_by_device(name, supports, only)
    limits = Limits(
        features, only, half_on_cuda, max_head_dim, head_dim_multiple, equal_head_dims, capability, newest_capability
    )
    if unpads and (limits.features & {"mask", "bias", "mask_mod", "score_mod"}):
        raise ValueError(
            f'backend "{name}" unpads, so it cannot take a mask, a bias or a mod: those are for padded rows'
        )

    def add(function: Function) -> Function:
        if name in _registered or name in RESERVED:
            raise ValueError(f'there already is a backend named "{name}". Choose another name')
        backend = FunctionBackend(name, function)
        backend.unpads, backend.own_refuse, backend.own_prepare = unpads, refuse, prepare
        backend.limits, backend.library, backend.options = limits, library, dict(options or {})
        backend.kernels = None if kernels is None else tuple(kernels)
        backend.computes_in_fp32, backend.tunes_itself = computes_in_fp32, tunes_itself
        backend.fallback_hint = fallback_hint
        _registered[name] = backend
        return function

    return add


def _features_by_device(
    name: str, supports: Collection[str] | Mapping[str, Collection[str]], only: str | None
) -> dict[str, set[str]]:
    named = supports if isinstance(supports, Mapping) else dict.fromkeys(("cpu", "cuda"), supports)
    if named.keys() - {"cpu", "cuda"} or any(isinstance(listed, str) for listed in named.values()):
        raise ValueError(
            f'backend "{name}": `supports` is a set such as {{"causal"}}, or one set each for "cpu" and "cuda"; '
            f"got {supports!r}"
        )
    found = {device: set(listed) for device, listed in named.items()}
    for features in found.values():
        if only:
            features.add(only)
        if unknown := features - FEATURES.keys():
            raise ValueError(f'backend "{name}" names unknown features {sorted(unknown)}; there are {list(FEATURES)}')
    return found


def known_backends() -> list[Backend]:
    """The built-in backends and those registered so far. A package's are only loaded once they are asked for."""
    return [*map(get_backend, BUILT_IN), *_registered.values()]


def backend_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *sorted(entry_points(group=ENTRY_POINT_GROUP).names), *_registered]))


def get_backend(name: str | Mapping[str, str]) -> Backend:
    """Find a backend by its name, or make a mix, such as {"default": "sdpa", "window": "flex"}."""
    if not isinstance(name, str):
        return Mix({key: get_backend(member) for key, member in checked_mix(name).items()})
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
