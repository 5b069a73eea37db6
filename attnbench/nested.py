"""Finds the tensors in what a foreign model takes and returns: lists, mappings and dataclasses, to any depth."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from operator import is_
from typing import Any

from torch import Size, Tensor


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {x.name: getattr(value, x.name, None) for x in dataclasses.fields(value)}
    return {}


def tensors_in(value: Any, kind: Any = Tensor) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
        return
    for part in _parts(value).values():
        yield from tensors_in(part, kind)


def tensors_with_a_shape(value: Any) -> list[Tensor]:
    return [x for x in tensors_in(value) if not x.is_nested]


def shapes_in(value: Any) -> list[Size]:
    return [x.shape for x in tensors_with_a_shape(value)]


def map_tensors(change: Callable[[Any], Any], value: Any, kind: Any = Tensor) -> Any:
    """Copy only the containers in which something changes. `kind` is the class to look for."""
    if isinstance(value, kind):
        return change(value)
    parts = _parts(value)
    changed = {key: map_tensors(change, part, kind) for key, part in parts.items()}
    if all(map(is_, changed.values(), parts.values())):
        return value
    if isinstance(value, list | tuple):
        return type(value)(*changed.values()) if hasattr(value, "_fields") else type(value)(list(changed.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return changed
    value = copy.copy(value)
    for key, part in changed.items():
        if isinstance(value, MutableMapping):
            value[key] = part
        else:
            object.__setattr__(value, key, part)  # it may be frozen
    return value
