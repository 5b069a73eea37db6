"""Records a script's way from a batch to its loss: the calls of its model, and torch's functions around them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from attnbench.attention import compat
from attnbench.attention.check.case import with_strides
from attnbench.attention.intercept.autocast import autocast_dtype, autocast_to
from attnbench.attention.intercept.gradients import in_a_backward_pass, nodes_behind
from attnbench.attention.intercept.written_out.follower import METADATA, Operation
from attnbench.changes.model import MODEL, Root
from attnbench.nested import map_tensors, tensors_in

_MOST_PASSES = 4  # backward passes; more only repeat the same code on other micro-batches


class _Value:
    """Stands for a tensor that an earlier call on the tape has made."""

    def __init__(self, tensor: Tensor) -> None:
        self.has_gradient = tensor.requires_grad


@dataclass
class _Call:
    function: Callable[..., Any]
    given: Any  # its arguments and named arguments, with values in the place of tensors
    autocast: tuple[str, torch.dtype | None]
    with_gradients: bool
    in_place: bool = False
    is_cut_off: bool = False  # one of its tensors has a gradient's way that is not on the tape
    results: list[_Value] = field(default_factory=list)


@dataclass
class _End:
    """A tensor that a backward pass starts from, and the gradient that it got."""

    value: _Value
    gradient: Tensor | None = None

    def listen_to(self, tensor: Tensor) -> None:
        def note(gradient: Tensor | None) -> None:
            if gradient is not None and self.gradient is None:
                self.gradient = gradient.detach().to("cpu", copy=True)

        tensor.register_hook(note)


class Tape(TorchFunctionMode):
    """Where it loses the thread, as in an autograd.Function, it repeats each call of the model by itself."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._trained: set[tuple[Root, str]] = set()  # by name, since FSDP puts other tensors there during a pass
        self._loose_weights: dict[int, Tensor] = {}  # that the script uses outside its model, by their ids
        self.is_whole = True  # from the batch to each loss
        self._device, self._values = device, WeakIdKeyDictionary()
        self._calls, self._losses = list[_Call](), list[_End]()
        self._lone_calls, self._outputs = list[_Call](), list[_End]()
        self._nodes: list[tuple[Root, Any, _End]] = []  # autograd's, for each of those outputs
        self._called, self._reached = set[Root](), set[Root]()  # the second by a backward pass on the tape
        self._passes, self._is_paused, self._is_done = count(1), False, False

    @contextmanager
    def recording(self) -> Iterator[None]:
        watcher, MODEL.watcher = MODEL.watcher, self._call_model
        self.__enter__()  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            compat.remove_function_mode(self)
            MODEL.watcher, self._is_done = watcher, True
            # A loss that is computed in chunks hands the model its gradient in a pass of its own.
            self.is_whole &= self._reached >= {root for root, _, end in self._nodes if end.gradient is not None}
            self._nodes = []

    def before_backward(self, outputs: Any) -> None:
        if self._is_done:
            return
        with self._paused():
            for loss in (x for x in tensors_in(outputs) if x.requires_grad):
                self.is_whole &= not self._is_cut_off(loss)
                if isinstance(value := self._held(loss), _Value):
                    self._losses.append(end := _End(value))
                    end.listen_to(loss)
                    behind = set(nodes_behind(loss))
                    self._reached |= {root for root, node, _ in self._nodes if node in behind}
        self.is_whole &= not any(call.is_cut_off for call in _needed_for(self._losses, self._calls))
        has_all = self._called >= {*MODEL.roots} and self._reached >= {root for root, _, _ in self._nodes}
        self._is_done = next(self._passes) == _MOST_PASSES or has_all

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # flex_attention traces itself, also where compiling is off
            return function(*args, **(kwargs or {}))
        named = kwargs or {}
        if self._is_paused or self._is_done or in_a_backward_pass():
            return function(*args, **named)
        operation, trains = Operation.of(function, tuple(args), named), torch.is_grad_enabled()
        in_place = operation.in_place or operation.name in ("setitem", "set")
        counts = any(x in self._values or (trains and x.requires_grad) for x in tensors_in((args, named)))
        is_a_pass = operation.name in ("backward", "grad") and not named.get("create_graph")
        if not counts or is_a_pass or operation.name in METADATA or (in_place and (not trains or not args)):
            return function(*args, **named)
        base = args[0]._base if in_place and isinstance(args[0], Tensor) else None
        if base is not None and args[0] not in self._values and not base.requires_grad:  # as in `losses[0] += loss`
            self._note_a_view(args[0], base)
        call = self._call(function, (args, named), in_place=in_place)
        result = function(*args, **named)
        if base is not None and base in self._values:
            self._values[base].has_gradient = base.requires_grad
        call.results = self._values_for(args[0] if in_place else result)
        self._calls.append(call)
        return result

    def _note_a_view(self, view: Tensor, base: Tensor) -> None:
        place = (view.shape, view.stride(), view.storage_offset() - base.storage_offset())
        for function, arguments, result in ((torch.clone, (base,), base), (torch.as_strided, (base, *place), view)):
            if result not in self._values:
                self._calls.append(call := self._call(function, (arguments, {})))
                call.results = self._values_for(result)

    def _call_model(self, root: Root, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if self._is_done or in_a_backward_pass():
            return root.changed(*arguments, **named)
        with self._paused():
            call = self._call(root.changed, (arguments, named))
            alone = replace(call, given=map_tensors(_copy, (arguments, named)))
            self._trained |= {(root, name) for name, x in root.module.named_parameters() if x.requires_grad}
            result = root.changed(*arguments, **named)
            call.results = alone.results = self._values_for(result)
            for value, x in zip(call.results, tensors_in(result), strict=True):
                if value.has_gradient:
                    self._outputs.append(end := _End(value))
                    self._nodes.append((root, x.grad_fn, end))
                    end.listen_to(x)
        self._calls.append(call)
        self._lone_calls.append(alone)
        self._called.add(root)
        return result

    @contextmanager
    def _paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _call(self, function: Callable[..., Any], given: Any, *, in_place: bool = False) -> _Call:
        kind = self._device.type
        dtype = autocast_dtype(kind)
        is_cut_off = any(map(self._is_cut_off, tensors_in(given)))
        with compat.without_dispatch_modes():
            held = map_tensors(self._held, given)
        return _Call(function, held, (kind, dtype), torch.is_grad_enabled(), in_place, is_cut_off)

    def _is_cut_off(self, x: Tensor) -> bool:
        return not x.is_leaf and not (x in self._values and self._values[x].has_gradient)

    def _held(self, x: Tensor) -> _Value | Tensor:
        value: _Value | None = self._values.get(x)
        if value and (value.has_gradient or not x.requires_grad):
            return value
        if x.requires_grad and x.is_leaf:
            self._loose_weights |= {id(x): x} if isinstance(x, nn.Parameter) else {}
            return x
        return _copy(x)

    def _values_for(self, result: Any) -> list[_Value]:
        values = [_Value(x) for x in tensors_in(result)]
        for x, value in zip(tensors_in(result), values, strict=True):
            if not isinstance(x, nn.Parameter):
                self._values[x] = value
        return values

    @property
    def weights(self) -> dict[int, Tensor]:
        """Those that are trained on it, by their ids."""
        named = ((root, *each) for root in MODEL.roots for each in root.module.named_parameters())
        weights = {id(x): x for root, name, x in named if (root, name) in self._trained} | self._loose_weights
        # Sharding frees a whole weight after its pass, and to read it then would end the process.
        return {key: x for key, x in weights.items() if getattr(x, "_local_tensor", x).untyped_storage().size()}

    @property
    def has_an_end(self) -> bool:
        return any(end.gradient is not None for end in (self._losses if self.is_whole else self._outputs))

    def replay(self) -> list[tuple[Tensor, Tensor]]:
        """Make the forward pass again. Give each tensor that a backward pass starts from, with its gradient."""
        ends = [end for end in (self._losses if self.is_whole else self._outputs) if end.gradient is not None]
        made: dict[_Value, Tensor] = {}

        def real(x: _Value | Tensor) -> Tensor:
            return made[x] if isinstance(x, _Value) else x if x.requires_grad else _copy(x)  # a call may write to it

        for call in _needed_for(ends, self._calls if self.is_whole else self._lone_calls):
            arguments, named = map_tensors(real, call.given, (_Value, Tensor))
            kind, dtype = call.autocast
            with torch.set_grad_enabled(call.with_gradients), autocast_to(kind, dtype):
                result = call.function(*arguments, **named)
            made |= zip(call.results, tensors_in(arguments[0] if call.in_place else result), strict=True)
        return [(made[end.value], end.gradient.to(made[end.value])) for end in ends if end.gradient is not None]


def _copy(x: Tensor) -> Tensor:
    """In the same layout, or compiled code would take it for a new kind of input."""
    if type(x) is not Tensor or x.layout != torch.strided or x.is_nested or 0 in x.stride() or not x.numel():
        return x.detach()
    with torch.no_grad():
        return with_strides(x, x.stride())


def _needed_for(ends: Iterable[_End], calls: list[_Call]) -> list[_Call]:
    """Without what the script only logs. A write to a tensor stays, since it may show through a view."""
    needed, kept = {end.value for end in ends}, []
    for call in reversed(calls):
        if needed.intersection(call.results) or (call.in_place and isinstance(call.given[0][0], _Value)):
            needed.update(tensors_in(call.given, _Value))
            kept.append(call)
    return kept[::-1]
