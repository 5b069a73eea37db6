"""Finds two things that slow a step down: places where the host waits for the device, and copies of q, k or v."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Generator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnbench.attention.backend import Backend, attend
from attnbench.attention.check.case import Case, step_arguments
from attnbench.attention.compat import OperatorWatch
from attnbench.attention.intercept.blind_queries import has_blind_queries
from attnbench.attention.intercept.mask_reading import Reading, read_mask
from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.written_out.fusing import fused
from attnbench.attention.problem import Call
from attnbench.results.record import CodeEvent, Copy
from attnbench.source_lines import calling_line, frames
from attnbench.workloads.base import Workload

_READ_BACK = frozenset(
    {"item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "unique", "equal", "allclose"}
    | {"__bool__", "__int__", "__float__", "__index__"}
)
_OUR_READERS = {
    Router._read_back.__code__: "this backend gets cu_seqlens through the host",
    read_mask.__code__: "the mask is read, to give this backend its pattern",
    Reading.holds_for.__code__: "the scores are measured, since the mask hides keys with a finite number",
    has_blind_queries.__code__: "the mask is searched for queries that see no key",
    fused.__code__: "the mask is read, to fuse this attention",
}


def syncs_in_a_step() -> Generator[None, None, list[CodeEvent]]:
    """Find the syncs that two steps in a row have on a GPU. A loss that is logged now and then is not among them."""
    first = yield from _syncs_of_one_step()
    second = yield from _syncs_of_one_step()
    return _events(first & second)


def _syncs_of_one_step() -> Generator[None, None, Counter[tuple[str, str]]]:
    """Count one step's syncs, as CUDA's own debug mode reports them."""
    found: Counter[tuple[str, str]] = Counter()
    real_synchronize = torch.cuda.synchronize

    def show(message: Warning | str, *_: Any) -> None:
        if "called a synchronizing CUDA operation" in str(message):
            in_backward = any(frame.f_code is Tensor.backward.__code__ for frame in frames())
            reason = "a copy that blocks" + (", in the backward pass" if in_backward else "")
            found[calling_line(), _for_the_backend() or reason] += 1

    def synchronize(device: Any = None) -> None:
        # torch itself waits as it prepares a new shape's CUDA graph, which `graphs_per_shape` tells.
        if not any(frame.f_code.co_filename.endswith("cudagraph_trees.py") for frame in frames()):
            found[calling_line(), "torch.cuda.synchronize"] += 1
        real_synchronize(device)

    with warnings.catch_warnings(), patch.object(torch.cuda, "synchronize", synchronize):
        warnings.simplefilter("always")
        warnings.showwarning = show  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return found


def _for_the_backend() -> str | None:
    """Give the reason if attnbench itself is reading a tensor just now, since the user's line shows no such read."""
    return next(filter(None, (_OUR_READERS.get(frame.f_code) for frame in frames())), None)


class _ReadBacks(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._read_by_us: list[Tensor] = []
        self.found: Counter[tuple[str, str]] = Counter()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        indices = args[1] if name == "__getitem__" and isinstance(args[1], tuple) else args[1:2]
        by_mask = name == "__getitem__" and any(isinstance(x, Tensor) and x.dtype == torch.bool for x in indices)
        if name in _READ_BACK and (reason := _for_the_backend()):
            # On a GPU we copy each tensor once, and all else happens on the host.
            if name == "cpu" and not any(args[0] is known for known in self._read_by_us):
                self._read_by_us.append(args[0])
                self.found[calling_line(), reason] += 1
        elif name in _READ_BACK or by_mask:
            self.found[calling_line(), "indexing by a mask" if by_mask else name.strip("_") + "()"] += 1
        return func(*args, **(kwargs or {}))


def syncs_that_a_gpu_would_have(workload: Workload) -> list[CodeEvent]:
    """On CPU nothing waits, so the calls that read a tensor's values are counted, in one forward pass."""
    if not (forward_pass := workload.spare_forward_pass()):
        return []
    with (
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),
        workload.precision.autocast(workload.device),
        _ReadBacks() as mode,
    ):
        forward_pass()
    return _events(mode.found)


def _events(found: Counter[tuple[str, str]]) -> list[CodeEvent]:
    return [CodeEvent(where=where, reason=reason, count=count) for (where, reason), count in found.most_common()]


class _Copies(OperatorWatch):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages = {x.untyped_storage().data_ptr() for x in inputs}
        self.sizes = {x.numel() for x in inputs}
        self.calls: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        source: Any = args[0] if func is torch.ops.aten.clone.default else None
        has_their_size = type(source) is Tensor and source.numel() in self.sizes
        if has_their_size and source.untyped_storage().data_ptr() in self.storages:
            self.calls[where := calling_line()] += 1
            self.bytes[where] += source.nbytes
        return func(*args, **(kwargs or {}))


def layout_copies(backend: Backend, calls: list[Call]) -> list[Copy]:
    """Find where the backend copies q, k or v only to lay them out in another way, in one forward pass."""
    copies: dict[str, Copy] = {}
    for call in calls:
        case = Case(backend, call.problem, call.lengths, call.strides)
        arguments, _ = step_arguments(case)
        attend(**arguments)  # anything that it compiles, it should compile undisturbed
        with _Copies([arguments[name] for name in "qkv"]) as mode:
            attend(**arguments)
        for where, count in mode.calls.items():
            copy = copies.setdefault(where, Copy(where=where, count=0, bytes=0))
            copy.count += math.ceil(call.count * count)
            copy.bytes += round(call.count * mode.bytes[where])
    return list(copies.values())
