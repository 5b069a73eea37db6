"""Tensors that stand for scores and weights in eager code, and are computed only if somebody reads them.

All that comes from one first product shares a `_Tape` of the model's own calls. Reading any of them replays the whole
tape in order, so views and writes in place mean just what they did. From then on they pass everything to real tensors.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from attnbench.attention import compat
from attnbench.attention.intercept.autocast import autocast_dtype, autocast_to
from attnbench.attention.intercept.gradients import is_outside_training
from attnbench.attention.intercept.written_out.call import attend
from attnbench.attention.intercept.written_out.chain import NotAttentionError
from attnbench.attention.intercept.written_out.follower import METADATA, Follower, Operation, Reading
from attnbench.attention.intercept.written_out.fusing import Fused, departs_from_causal, fused
from attnbench.attention.intercept.written_out.products import PRODUCTS, product_of
from attnbench.attention.intercept.written_out.rewriting import Place

_follower = Follower()
_AS_IS = "Train it as_is, or call scaled_dot_product_attention there"


class _Spec(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, x: Tensor) -> "_Spec":
        return cls(tuple(x.shape), x.stride(), x.dtype, x.device)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)


class _Earlier(NamedTuple):
    """Stands on a tape for the result of an earlier call on it."""

    number: int


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    named: dict[str, Any]
    autocast: torch.dtype | None
    result: "weakref.ref[Deferred]"


def _mapped(change: Callable[[Any], Any], values: Iterable[Any]) -> tuple[Any, ...]:
    """Quicker than a pytree, which counts for a function that runs several times a layer."""
    return tuple([_mapped(change, x) if type(x) in (tuple, list) else change(x) for x in values])


def _given(change: Callable[[Any], Any], call: Operation | _Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Its arguments and named arguments, each changed."""
    named = dict(zip(call.named, _mapped(change, call.named.values()), strict=True)) if call.named else {}
    return _mapped(change, call.arguments), named


class _Tape:
    def __init__(self, place: Place, device: torch.device) -> None:
        self.place, self.device, self.has_gradients = place, device, torch.is_grad_enabled()
        self.calls: list[_Call] = []
        self.is_fused = False
        self._versions: list[tuple[Tensor, int]] = []

    def held(self, x: Any) -> Any:
        """Copy a tensor that may well be overwritten before the weights are read: a parameter, or a cache of keys."""
        if not isinstance(x, Tensor) or isinstance(x, Deferred):
            return x
        if is_outside_training() or x.is_inference() or isinstance(x if x._base is None else x._base, nn.Parameter):
            return x.clone()
        self._versions.append((x, x._version))
        return x

    def add(self, function: Callable[..., Any], operation: Operation, result: "Deferred") -> None:
        def on_the_tape(x: Any) -> Any:
            return _Earlier(x.number) if isinstance(x, Deferred) and x.tape is self else x

        arguments, named = _given(on_the_tape, operation)
        self.calls.append(_Call(function, arguments, named, autocast_dtype(self.device.type), weakref.ref(result)))

    def require_unchanged(self) -> None:
        if any(x._version != version for x, version in self._versions):
            raise RuntimeError(
                f"attnbench has put off the product at {self.place.where}, and q, k or a mask has since been changed "
                f"in place, which the first steps did not do. {_AS_IS}"
            )

    def replay(self) -> None:
        self.require_unchanged()
        results: list[Tensor] = []

        def real(x: Any) -> Any:
            return results[x.number] if isinstance(x, _Earlier) else x.real_tensor() if isinstance(x, Deferred) else x

        # Checkpointing would expect a late reading to come again when it recomputes.
        apart = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x) if self.is_fused else nullcontext()
        with torch.inference_mode(False), torch.set_grad_enabled(self.has_gradients), apart:
            for call in self.calls:
                with autocast_to(self.device.type, call.autocast):
                    operation = Operation.of(call.function, *_given(real, call))
                    results.append(operation.result_from(call.function(*operation.arguments, **operation.named)))
        for call, result in zip(self.calls, results, strict=True):
            if (deferred := call.result()) is not None:
                deferred.value = result
                _follower.known.pop(deferred, None)
        self.calls, self._versions = [], []


class Deferred(Tensor):
    tape: _Tape
    number: int  # of the call that made it
    value: Tensor | None
    has_a_link: bool

    @staticmethod
    def standing_for(spec: _Spec, tape: _Tape, trained: Tensor | None) -> "Deferred":
        """`trained` is one of its inputs that needs a gradient."""
        made: Deferred = _empty(spec) if trained is None else _Link.apply(trained, spec, tape.place)  # type: ignore[no-untyped-call]
        made.tape, made.number, made.value, made.has_a_link = tape, len(tape.calls), None, trained is not None
        return made

    def real_tensor(self) -> Tensor:
        if self.value is None:
            self.tape.replay()
        assert self.value is not None
        return self.value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = Operation.of(function, tuple(args), kwargs or {})
        with compat.without_subclass_functions():
            operation = operation.with_template(_without_values)
            deferred = [x for x in operation.tensors() if isinstance(x, Deferred)]
            is_waiting = bool(deferred) and all(x.value is None for x in deferred)
            # Reentrant checkpointing gives its outputs their gradient afterwards. Autograd must see the call then.
            if any(x.requires_grad and not x.has_a_link for x in deferred) or (
                is_waiting and operation.name in METADATA
            ):
                return function(*operation.arguments, **operation.named)
            if operation.name in ("register_hook", "retain_grad") and deferred[0].tape.is_fused:
                where = deferred[0].tape.place.where
                raise RuntimeError(f"the attention at {where} is fused, so its weights get no gradient. {_AS_IS}")
            if is_waiting:
                with suppress(NotAttentionError):
                    return _attend(function, operation) if operation.name in PRODUCTS else _put_off(function, operation)
            arguments, named = tree_map_only(Deferred, Deferred.real_tensor, (operation.arguments, operation.named))
        return function(*arguments, **named)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Native code comes this way, past `__torch_function__`."""
        with compat.with_autograd(), compat.without_subclass_functions():
            arguments, named = tree_map_only(Deferred, lambda x: x.real_tensor().detach(), (args, kwargs or {}))
        return function(*arguments, **named)


def _without_values(x: Any) -> Any:
    is_waiting = isinstance(x, Deferred) and x.value is None
    return torch.empty((), dtype=x.dtype, device=x.device).expand(x.shape) if is_waiting else x


def _empty(spec: _Spec) -> Deferred:
    return compat.without_storage(Deferred, spec.shape, spec.strides, dtype=spec.dtype, device=spec.device)


class _Link(torch.autograd.Function):
    """A model's own autograd.Function takes a deferred tensor without asking. Its gradient must not vanish there."""

    @staticmethod
    def forward(context: Any, trained: Tensor, spec: _Spec, place: Place) -> Tensor:
        context.place = place
        context.set_materialize_grads(False)
        return _empty(spec)

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[None, None, None]:
        if gradient is not None:
            raise RuntimeError(
                f"the weights of the attention at {context.place.where} went into an autograd.Function, "
                f"which the first steps did not do. {_AS_IS}"
            )
        return None, None, None


class _Slice(NamedTuple):
    """Python 3.11 cannot hash a slice."""

    bounds: tuple[Any, ...]


def _result_of(function: Callable[..., Any], operation: Operation, device: torch.device) -> _Spec:
    def described(x: Any) -> Any:
        if isinstance(x, slice):
            return _Slice((x.start, x.stop, x.step))
        return _Spec.of(x) if isinstance(x, Tensor) else x

    arguments, named = _given(described, operation)
    if spec := _result_without_values(function, arguments, tuple(named.items()), device, autocast_dtype(device.type)):
        return spec
    raise NotAttentionError(f"`{operation.name}` needs values")


@lru_cache(maxsize=1024)
def _result_without_values(
    function: Callable[..., Any], arguments: Any, named: Any, device: torch.device, autocast: torch.dtype | None
) -> _Spec | None:
    """torch knows best which shape and dtype a call gives, also under autocast."""

    def fake(x: Any) -> Any:
        return x.empty() if isinstance(x, _Spec) else slice(*x.bounds) if isinstance(x, _Slice) else x

    # If the call is at fault, it fails again on the real tensors.
    with suppress(Exception), compat.without_dispatch_modes(), compat.FakeTensorMode(), torch.no_grad():
        result = function(*_mapped(fake, arguments), **dict(_mapped(fake, named)))
        return _Spec.of(result) if isinstance(result, Tensor) else None
    return None


def _holding(operation: Operation, tape: _Tape) -> Operation:
    return Operation(operation.name, *_given(tape.held, operation), operation.in_place)


def _trained_input(operation: Operation) -> Tensor | None:
    is_cut_off = not torch.is_grad_enabled() or operation.name == "detach"
    return None if is_cut_off else next((x for x in operation.tensors() if x.requires_grad), None)


def first_product(place: Place, function: Callable[..., Any], operation: Operation) -> Tensor:
    """Return a deferred tensor for a product that may begin attention, and else its real result."""
    tensors = operation.tensors()
    are_plain = all(type(x) in (Tensor, nn.Parameter) and x.numel() and not x.is_meta for x in tensors)
    if are_plain and product_of(*operation[:3]):
        with suppress(NotAttentionError):
            spec, tape = _result_of(function, operation, tensors[0].device), _Tape(place, tensors[0].device)
            operation = _holding(operation, tape)
            with compat.without_subclass_functions():
                result = Deferred.standing_for(spec, tape, _trained_input(operation))
                product = product_of(*operation[:3])
                assert product
                _follower.begin(product, result, tape)
            tape.add(function, operation, result)
            return result
    return function(*operation.arguments, **operation.named)  # type: ignore[no-any-return]


def _put_off(function: Callable[..., Any], operation: Operation) -> Tensor:
    if not operation.is_followed:
        raise NotAttentionError(f"`{operation.name}` needs values")
    first = next(x for x in operation.tensors() if isinstance(x, Deferred))
    tape = first.tape
    spec = _Spec.of(first) if operation.name == "setitem" else _result_of(function, operation, first.device)
    operation = _holding(operation, tape)
    result = first if operation.in_place else Deferred.standing_for(spec, tape, _trained_input(operation))
    _follower.follow(operation, result)
    tape.add(function, operation, result)
    return result


def _attend(function: Callable[..., Any], operation: Operation) -> Tensor:
    reading = _follower.reading(operation)
    weights = reading.product.left.tensor
    assert isinstance(weights, Deferred)
    tapes: list[_Tape] = [weights.tape, *(family.origin for family in (reading.family, *reading.family.partners))]
    for tape in tapes:
        tape.require_unchanged()
    spec = _result_of(function, operation, weights.device)
    with compat.with_subclass_functions():  # a bias or the values can be deferred too
        output = _fused_output(reading, spec.dtype)
    for tape in tapes:
        tape.is_fused = True
    return output if reading.family.origin.place.takes_any_layout else spec.empty().copy_(output)


def _fused_output(reading: Reading, dtype: torch.dtype) -> Tensor:
    """A GPU would stand idle while its mask is read. So one that has been causal is read while that call runs."""
    if reading.family.origin.place.is_causal:
        expected = fused(reading, dtype, causal=True)
        if expected.square_mask is None:
            return _output_of(expected)
        departs = _read_beside(expected.square_mask)
        output = _output_of(expected)
        if not departs():
            return output
    return _output_of(fused(reading, dtype))


def _output_of(call: Fused) -> Tensor:
    return call.restore(attend(*(x.real_tensor() if isinstance(x, Deferred) else x for x in call.arguments)))


def _read_beside(mask: Tensor) -> Callable[[], bool]:
    """Give a function that says if the mask is not causal. On a GPU it does not wait for what is launched meanwhile."""
    if not mask.is_cuda:
        return lambda: bool(departs_from_causal(mask))
    is_made = torch.cuda.current_stream(mask.device).record_event()

    def departs() -> bool:
        with torch.cuda.stream(stream := _side_stream(mask.device)):
            stream.wait_event(is_made)
            flag = departs_from_causal(mask).to("cpu", non_blocking=True)
        stream.record_event().synchronize()
        return bool(flag)

    return departs


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # its small kernels do not queue behind attention's
