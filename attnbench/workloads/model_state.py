"""What a model carries from one forward pass into the next, such as a memory, a counter or running statistics."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from attnbench import generators

Container = dict[Any, Any] | list[Any] | deque[Any]
_DATA = 10_000  # items; a longer list in a file is its data


class ModelState:
    """What each module's attributes are bound to, what its lists and dicts hold, and its buffers' values."""

    def __init__(
        self, model: nn.Module, *, with_parameters: bool = False, files: Sequence[dict[str, Any]] = ()
    ) -> None:
        """`files` are the variables of those that define it. New ones stay, since Dynamo keeps its graphs there."""
        self._model = model
        self._variables = [(file, name, x) for file in files for name, x in file.items() if not name.startswith("__")]
        containers: list[Container] = [vars(module) for module in model.modules()]
        containers += [x for each in containers for x in _values(each) if isinstance(x, dict | list | deque)]
        containers += [x for *_, x in self._variables if type(x) in (dict, list, deque) and len(x) < _DATA]
        self._containers = [(each, list(each), _values(each)) for each in containers]
        self._tensors = [(x, x.detach().clone()) for x in model.buffers() if _can_be_written(x)]
        if with_parameters:  # on the host, since the device may have no room for a second copy
            self._tensors += [(x, x.detach().to("cpu", copy=True)) for x in model.parameters() if _can_be_written(x)]

    def tensors_have_changed(self) -> bool:
        return not all(torch.equal(x, before.to(x)) for x, before in self._tensors)

    def has_changed(self) -> bool:
        same_attributes = all(_holds(container, values) for container, _, values in self._containers)
        same_attributes &= all(file.get(name) is x for file, name, x in self._variables)
        return not same_attributes or self.tensors_have_changed()

    def restore(self) -> None:
        # A block is compiled on its first use, and `Module.compile` keeps that in an attribute too.
        compiled = {each: each._compiled_call_impl for each in self._model.modules() if each._compiled_call_impl}
        for container, keys, values in self._containers:
            if not _holds(container, values):
                _refill(container, keys, values)
        for file, name, x in self._variables:
            file[name] = x
        for module, call in compiled.items():
            vars(module)["_compiled_call_impl"] = call
        for x, before in self._tensors:
            if x.shape == before.shape:
                x.data.copy_(before)
            else:
                x.data = before.to(x)


def _can_be_written(x: Tensor) -> bool:
    return not is_lazy(x) and x.layout == torch.strided and 0 not in x.stride()


def _values(container: Container) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _holds(container: Container, values: list[Any]) -> bool:
    now = _values(container)
    return len(now) == len(values) and all(map(is_, now, values))


def _refill(container: Container, keys: list[Any], values: list[Any]) -> None:
    container.clear()
    if not isinstance(container, dict):
        container.extend(values)
        return
    for key, value in zip(keys, values, strict=True):  # a Counter's `update` means something else
        container[key] = value


@contextmanager
def state_kept(model: nn.Module, *, with_parameters: bool = False) -> Iterator[None]:
    """Undo what the passes inside do to the model."""
    state = ModelState(model, with_parameters=with_parameters)
    try:
        yield
    finally:
        state.restore()


@contextmanager
def unnoticed(model: nn.Module, *, with_parameters: bool = False) -> Iterator[None]:
    """Run passes without a trace in the model or the random state. All rows and ranks get the same draws in them."""
    with generators.kept(), state_kept(model, with_parameters=with_parameters):
        generators.seed_all(0)
        yield
