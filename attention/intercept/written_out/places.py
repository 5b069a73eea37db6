"""What a rewritten function calls in the place of a product."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.bypass import REDIRECTION
from attnbench.attention.compat import inside_torch_func
from attnbench.attention.intercept import dispatch
from attnbench.attention.intercept.gradients import is_outside_training
from attnbench.attention.intercept.written_out.deferred import first_product
from attnbench.attention.intercept.written_out.follower import Operation
from attnbench.attention.intercept.written_out.in_graphs import fused_in_the_graph
from attnbench.attention.intercept.written_out.products import PRODUCTS, product_of
from attnbench.attention.intercept.written_out.rewriting import PLACES, Place, rewrite

_CALLS_OF_A_FROZEN_MODEL = 100  # more without gradients, between two backward passes, are sampling or evaluation
_WORTH_FUSING = {"cpu": 2**17, "cuda": 2**24}  # fewer scores take less time than the host needs to follow them


class _State:
    def __init__(self) -> None:
        self.keeps_own_lines = False  # the search and the check must see the code as it is written
        self.is_recording = False  # the fused call is made although no backend gets it
        self.observer: Callable[[Any], None] | None = None  # gets each eager first product's arguments, in all rows
        self.untrained_calls: int | None = None  # since a script's last backward pass; None outside a script


STATE = _State()


def swap_at(places: list[Place]) -> None:
    rewrite(places, product)


def note_a_backward_pass() -> None:
    STATE.untrained_calls = 0


@contextmanager
def as_written() -> Iterator[None]:
    """Meanwhile eager code runs its own lines at these places. Calls to a library go where they went."""
    before, STATE.keeps_own_lines = STATE.keeps_own_lines, True
    try:
        yield
    finally:
        STATE.keeps_own_lines = before


def product(number: int, function: Callable[..., Any] | None, /, *arguments: Any, **named: Any) -> Any:
    """`function` is None for the operator `@`."""
    is_swapped = REDIRECTION.active and not REDIRECTION.inside_plugin
    if torch.compiler.is_dynamo_compiling():
        result = arguments[0] @ arguments[1] if function is None else function(*arguments, **named)
        dispatch.note_graph(())
        return fused_in_the_graph(number, result) if is_swapped else result
    is_wanted = is_swapped or STATE.is_recording
    # A pickled function can come to a process without places.
    if (is_wanted or STATE.observer) and number < len(PLACES) and PLACES[number].begins:
        called, given = _unbound(function, arguments)
        if STATE.observer:
            STATE.observer((given, named))
        if is_wanted and not STATE.keeps_own_lines and _is_plain_eager():
            operation = Operation.of(called, given, named)
            if operation.name in PRODUCTS and (STATE.is_recording or not _is_quicker_as_written(operation)):
                return first_product(PLACES[number], called, operation)
    return arguments[0] @ arguments[1] if function is None else function(*arguments, **named)


def _is_quicker_as_written(operation: Operation) -> bool:
    """Sampling makes thousands of small calls, and fusing each would make it three times as slow."""
    if STATE.untrained_calls is None or not is_outside_training():
        return False
    STATE.untrained_calls += 1
    if STATE.untrained_calls <= _CALLS_OF_A_FROZEN_MODEL or not (first := product_of(*operation[:3])):
        return False
    return first.result_size() < _WORTH_FUSING.get(first.left.tensor.device.type, 0)


def _unbound(function: Any, arguments: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    if isinstance(owner := getattr(function, "__self__", None), Tensor):
        return getattr(Tensor, function.__name__), (owner, *arguments)
    return function or torch.matmul, arguments


def _is_plain_eager() -> bool:
    return not (torch.jit.is_tracing() or torch.compiler.is_compiling() or inside_torch_func())
