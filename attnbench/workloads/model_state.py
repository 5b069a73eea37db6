"""What a model carries from one forward pass into the next, such as a memory, a counter or running statistics."""

from collections.abc import Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import nn

Container = dict[Any, Any] | list[Any]


class Attributes:
    """What each module's attributes are bound to, and what its lists and dicts hold. No tensor is copied."""

    def __init__(self, model: nn.Module) -> None:
        containers: list[Container] = [vars(module) for module in model.modules()]
        containers += [x for each in containers for x in _contents(each) if isinstance(x, dict | list)]
        self._saved = [(container, _entries(container), _contents(container)) for container in containers]

    def have_changed(self) -> bool:
        return not all(_holds(container, contents) for container, _, contents in self._saved)

    def restore(self) -> None:
        for container, entries, contents in self._saved:
            if _holds(container, contents):
                continue
            container.clear()
            if isinstance(container, dict):
                container.update(entries)
            else:
                container.extend(entries)


def _entries(container: Container) -> list[Any]:
    return list(container.items() if isinstance(container, dict) else container)


def _contents(container: Container) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _holds(container: Container, contents: list[Any]) -> bool:
    now = _contents(container)
    return len(now) == len(contents) and all(map(is_, now, contents))


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    # An expanded tensor cannot be written to, by the model or here.
    buffers = [(x, x.clone()) for x in model.buffers() if x.layout != torch.strided or 0 not in x.stride()]
    try:
        yield
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)


@contextmanager
def state_kept(model: nn.Module) -> Iterator[None]:
    """Undo what the passes inside do to the model's attributes and buffers."""
    attributes = Attributes(model)
    try:
        with buffers_kept(model):
            yield
    finally:
        # A block is compiled on its first use, and `Module.compile` keeps that in an attribute too.
        compiled = {module: module._compiled_call_impl for module in model.modules() if module._compiled_call_impl}
        attributes.restore()
        for module, call in compiled.items():
            module._compiled_call_impl = call
