"""Finds attention in a forward pass that no backend gets: written out with matmuls, or by another library."""

import re
import traceback
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from attnbench.attention.compat import OperatorWatch
from attnbench.attention.intercept.gradients import in_a_backward_pass
from attnbench.results.record import CodeEvent
from attnbench.source_lines import calling_line
from attnbench.workloads.base import Unswapped

_PRODUCTS = ("aten::bmm", "aten::baddbmm")
_SOFTMAXES = ("aten::_softmax", "aten::_safe_softmax")
_CUTTING_OR_PADDING = ("aten::slice", "aten::cat", "aten::constant_pad_nd")  # weights, as for a sink
_LIBRARY_CALL = re.compile(r"attention|attn|natten|fmha")


@dataclass(frozen=True)
class _Scores:
    """What a tensor is made of: a product of q and k, and from the softmax on that call's place."""

    shapes: tuple[tuple[int, ...], ...]
    line: str  # of that product
    place: tuple[str, str] | None = None


class UnswappedSearch(OperatorWatch):
    """It follows each batched product of two activations through a softmax and into a second product.

    It runs in a recording pass, so any attention operator that no stand-in has called is someone else's.
    """

    def __init__(self, reasons: Mapping[str, str]) -> None:
        """`reasons` says for the line of a first product why its attention could not be fused."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._reasons, self._first_lines = reasons, dict[str, str]()
        self.paused = False  # inside a stand-in
        self._scores: Any = WeakIdKeyDictionary()
        self._found: Counter[tuple[str, str, Any]] = Counter()

    def found(self) -> list[Unswapped]:
        return [
            Unswapped(CodeEvent(where=where, reason=self._with_the_reason(where, how), count=count), shapes)
            for (where, how, shapes), count in self._found.items()
        ]

    def _with_the_reason(self, where: str, how: str) -> str:
        """A search that runs beside this one only gives its reasons at its end."""
        why = self._reasons.get(self._first_lines.get(where, ""))
        return f"{how}, and not swapped since {why}" if why else how

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.name().partition(".")[0]
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        if in_a_backward_pass() or self.paused:
            return result
        if _LIBRARY_CALL.search(name):
            self._found[calling_line(), f"a call to {name.removeprefix('aten::_')}", None] += 1
        elif name in _PRODUCTS:
            self._multiply(tensors[-2], tensors[-1], result)
        elif isinstance(result, Tensor):
            # Scaling, masking, casts, dropout and views keep the number of scores.
            sources = [self._scores[x] for x in tensors if x in self._scores and x.numel() == result.numel()]
            if not sources and name in _CUTTING_OR_PADDING:
                sources = [self._scores[x] for x in tensors if x in self._scores and self._scores[x].place]
            if sources:
                self._scores[result] = replace(sources[0], place=_place()) if name in _SOFTMAXES else sources[0]
        elif name == "aten::native_dropout" and tensors[0] in self._scores:
            self._scores[result[0]] = self._scores[tensors[0]]
        return result

    def _multiply(self, left: Tensor, right: Tensor, result: Tensor) -> None:
        weights = next((self._scores[x] for x in (left, right) if x in self._scores and self._scores[x].place), None)
        if weights:
            (batch, _, _), (_, _, keys) = weights.shapes
            values = right if left in self._scores else left
            (where, how), channels = weights.place, max(1, values.numel() // batch // keys)
            self._first_lines[where] = weights.line
            self._found[where, how, (*weights.shapes, (batch, keys, channels))] += 1
        elif len(right) == 1 or right.stride(0):  # or else it is a layer's weight, expanded over the batch
            self._scores[result] = _Scores((tuple(left.shape), tuple(right.shape)), calling_line())


def _place() -> tuple[str, str]:
    stack = traceback.extract_stack()
    if any(frame.name == "multi_head_attention_forward" for frame in stack):
        return calling_line(stack), "written out by nn.MultiheadAttention unless need_weights=False"
    return calling_line(stack), "written out with matmuls and a softmax"
