"""A stand-in for FlexAttention. Its mods are often closures made anew for each batch, so they travel with the call."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as module
from torch.nn.attention.flex_attention import AuxOutput, BlockMask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from attnbench.attention.backend import Backend
from attnbench.attention.bypass import unredirected
from attnbench.attention.catalog import AS_IS
from attnbench.attention.compat import TransformGetItemToIndex, is_forced_eager, without_dispatch_modes
from attnbench.attention.intercept.dispatch import stand_in
from attnbench.attention.intercept.router import Router, pattern_of_call
from attnbench.attention.intercept.statistics import NotComputed
from attnbench.attention.intercept.tensor_masks import attend_with_tensor
from attnbench.attention.layout.block_mask import tensor_of_block_mask
from attnbench.attention.layout.masks import Shape
from attnbench.attention.pattern import any_score_mod

_real: Any = unredirected(module.flex_attention)
_ANY_SCORE = -1234.567
UNCOMPILED = SimpleNamespace(calls=0)  # of the real function, which then holds all scores


class _Inputs(TorchDispatchMode):
    """Notes the numbers that some code computes with, and its tensors with how often each has been written to."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.found: list[Any] = []
        self._made: set[int] = set()
        self._kept: list[Tensor] = []  # so that no other tensor gets one's address

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tree_leaves((args, kwargs)):
            if not isinstance(x, Tensor):
                self.found.append(x)
            elif x.untyped_storage().data_ptr() not in self._made:
                self._kept.append(x)
                self.found.append((x.data_ptr(), object() if x.is_inference() else x._version))
        output = func(*args, **(kwargs or {}))
        made = [x for x in tree_leaves(output) if isinstance(x, Tensor)]
        self._made.update(x.untyped_storage().data_ptr() for x in made)
        self._kept += made
        return output


@dataclass
class _Dense:
    tensor: Tensor
    inputs: _Inputs
    is_current: bool = False  # until the next backward pass


_tensors: WeakKeyDictionary[BlockMask, dict[Shape, _Dense]] = WeakKeyDictionary()


def _route(
    router: Router,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,  # they tune the kernel that a backend replaces
    *,
    return_aux: Any = None,
) -> Any:
    output = _attend(router, query, key, value, score_mod, block_mask, scale)
    if return_aux is not None:
        lse = NotComputed(router, "lse", "flex_attention") if return_aux.lse else None
        highest = NotComputed(router, "max_scores", "flex_attention") if return_aux.max_scores else None
        return output, AuxOutput(lse, highest)  # type: ignore[arg-type]
    return (output, NotComputed(router, "lse", "flex_attention")) if return_lse else output


def _attend(
    router: Router,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None,
    block_mask: BlockMask | None,
    scale: float | None,
) -> Tensor:
    if score_mod is not None and _lacks_score_mods(router.backend, query) and _changes_nothing(score_mod, query):
        score_mod = None
    rows = len(query)
    q, k, v = (x.expand(rows, -1, -1, -1).transpose(1, 2) for x in (query, key, value))
    pattern = pattern_of_call(scale=scale, score_mod=None if score_mod is None else any_score_mod)
    if block_mask is not None and router.backend.takes_block_masks:
        output = router.attend(q, k, v, replace(pattern, masked=True), mask=block_mask, score_mod=score_mod)
        return output.transpose(1, 2)
    mask, shape = None, (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if block_mask is not None:
        if torch.compiler.is_compiling() and not router.reads_masks(q.device):
            mask = tensor_of_block_mask(block_mask, shape, q.device)
        else:
            mask = _shared_tensor(block_mask, shape, q)
    before = len(router.recorded or ())
    output = attend_with_tensor(router, q, k, v, mask, pattern, score_mod=score_mod)
    if router.recorded is not None and router.backend.name == AS_IS:  # which never sees that tensor
        router.amend_recorded(before, visible_share=None)
    return output.transpose(1, 2)


def _lacks_score_mods(backend: Backend, query: Tensor) -> bool:
    return backend.name != AS_IS and "score_mod" not in backend.limits.supports.get(query.device.type, ())


def _changes_nothing(score_mod: Callable[..., Tensor], query: Tensor) -> bool:
    """transformers always passes a score_mod, and for most models it hands its score back untouched.

    One place tells for all, since a score_mod may not branch on the values of its arguments.
    """
    score, first = torch.zeros((), device=query.device), torch.zeros((), dtype=torch.int32, device=query.device)
    with TransformGetItemToIndex():
        if score_mod(score, first, first, first, first) is not score:
            return False
        try:  # it may have written to the tensor, which a graph does not show. A number cannot be written to
            number: Any = score_mod(_ANY_SCORE, first, first, first, first)
        except (AttributeError, TypeError):
            return False
    return isinstance(number, float) and number == _ANY_SCORE


@torch.compiler.disable(reason="a block mask is read on the host, to give this backend the pattern in it")  # type: ignore[untyped-decorator]
def _shared_tensor(block_mask: BlockMask, shape: Shape, q: Tensor) -> Tensor:
    """Made once for all the layers that get this block mask, and again when what its mask_mod reads has changed."""
    known, trains = _tensors.setdefault(block_mask, {}), torch.is_grad_enabled() and q.requires_grad
    if trains and shape in known and known[shape].is_current:
        return known[shape].tensor
    with without_dispatch_modes():
        with _Inputs() as inputs:
            tensor_of_block_mask(block_mask, (1, 1, 1, 1), q.device)
        if shape not in known or known[shape].inputs.found != inputs.found:
            known[shape] = _Dense(tensor_of_block_mask(block_mask, shape, q.device), inputs)
    dense = known[shape]
    dense.is_current = trains
    if trains:  # looking takes too long for every layer, so it is done once a pass
        q.register_hook(lambda _: setattr(dense, "is_current", False))
    return dense.tensor


def as_written(*arguments: Any, **named: Any) -> Any:
    """Call the real function. On a GPU, compile it even in a pass that we keep eager, or it would hold all scores."""
    if not torch.compiler.is_compiling():
        if is_forced_eager():
            with torch.compiler.set_stance("default"), without_dispatch_modes():
                on_gpu = any(x.is_cuda for x in tree_leaves((arguments, named)) if isinstance(x, Tensor))
                return (compiled_flex_attention() if on_gpu else _real)(*arguments, **named)
        UNCOMPILED.calls += 1
    return _real(*arguments, **named)


@cache
def compiled_flex_attention() -> Callable[..., Any]:
    return torch.compile(_real)


def redirect_flex() -> None:
    as_written.__signature__ = inspect.signature(_real)  # type: ignore[attr-defined]
    function: Any = stand_in(_route, as_written)
    function.original = _real
    module.flex_attention = function
