"""Recognises a mask tensor that only says causal, a window, padding, packed documents or nothing.

Such a tensor shuts out every flash kernel. `read_mask` reduces it to the span of keys that each query sees, and guesses
patterns from those spans. It accepts a guess only if that gives every query, padding too, the very same span.
A finite number hides a key only while the scores are small beside it, which `Reading.holds_for` proves for each call.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from attnbench.attention.backend import PLANNING, planning_for
from attnbench.attention.compat import without_dispatch_modes
from attnbench.attention.layout.masks import sequence_span
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Pattern

# An additive mask hides a key with -inf, its dtype's minimum, or BERT's -10,000, which bf16 rounds up a little.
HIDDEN = -9000.0
_REMEMBERED = 4  # a model can have a mask for each kind of layer
BEYOND_ANY_SCORE = 1e30
NEGLIGIBLE = 100  # a key this far below another has a weight that fp32 cannot hold

T = TypeVar("T")


@dataclass(frozen=True)
class Reading:
    causal: bool
    window: int | None
    lengths: Lengths  # with `key_lengths` and `causal`, a query sees the real keys up to itself
    blind: Tensor | None  # [rows, queries] on the host: queries that see no key, and so give zeros
    depth: float  # the least that the mask subtracts from a hidden key's score

    def holds_for(self, q: Tensor, k: Tensor, pattern: Pattern) -> bool:
        """Whether no hidden key can have any weight. Under a mask such as -10,000, this waits for the device."""
        if self.depth >= BEYOND_ANY_SCORE:
            return True
        if pattern.weights_can_underflow:  # ALiBi or a score_mod could lower the visible keys as far
            return False
        with without_dispatch_modes(), torch.no_grad():
            largest = pattern.softcap or float(largest_product(q, k)) * (pattern.scale or q.shape[-1] ** -0.5)
        return 2 * largest + NEGLIGIBLE < self.depth


def largest_product(q: Tensor, k: Tensor) -> Tensor:
    """A bound on the size of any q · k."""
    wide = torch.promote_types(q.dtype, torch.float32)
    longest_q, longest_k = (torch.linalg.vector_norm(x, dim=-1, dtype=wide).amax() for x in (q, k))
    return longest_q * longest_k  # type: ignore[no-any-return]


def read_mask(mask: Tensor, rows: int, queries: int, keys: int) -> Reading | None:
    """`mask` is boolean or additive, and broadcasts to [rows, heads, queries, keys]. This waits for the device."""
    # The wait for a GPU is for all that it has queued, and is no cost of planning.
    with PLANNING.running() if mask.is_cpu else nullcontext():
        first, count, usable = _spans(mask, keys)
    with planning_for(mask.device):
        if not usable.all() or (first != first[:, :1]).any() or (count != count[:, :1]).any():
            return None
        first, count = (x[:, 0].expand(rows, queries) for x in (first, count))
        blind = count == 0
        for causal, window, lengths in _guesses(first, first + count, blind, keys):
            span = sequence_span(Pattern(causal=causal, window=window), lengths)
            if (((span.first == first) & (span.stop == first + count)) | blind).all():
                return Reading(causal, window, lengths, blind if blind.any() else None, _depth(mask))
    return None


def _depth(mask: Tensor) -> float:
    return math.inf if mask.dtype == torch.bool else -float(mask.masked_fill(mask == 0, -math.inf).amax())


def _spans(mask: Tensor, keys: int) -> Tensor:
    """On the host, for each query: its first key, how many it sees, and whether those two say all."""
    seen = (mask if mask.dtype == torch.bool else mask == 0).expand(-1, -1, -1, keys)
    count = seen.sum(-1)
    first = seen.view(torch.uint8).argmax(-1)
    stop = keys - seen.flip(-1).view(torch.uint8).argmax(-1)
    usable = (count == stop - first) | (count == 0)  # each query sees one unbroken span
    if mask.dtype != torch.bool:
        # A finite number hides nothing where it is added to all keys.
        usable &= (seen | (mask <= HIDDEN)).all(-1) & ((count > 0) | mask.isneginf().all(-1))
    return torch.stack([first, count, usable]).cpu()


def _guesses(first: Tensor, stop: Tensor, blind: Tensor, keys: int) -> Iterator[tuple[bool, int | None, Lengths]]:
    """Yield (causal, window, lengths) that may explain the spans, the simplest first. The caller tests each."""
    rows, queries = first.shape
    whole, place = Lengths.fixed(rows, queries, keys), torch.arange(queries)
    yield False, None, whole
    key_lengths = tuple(stop.masked_fill(blind, 1).amax(1).tolist())
    # An encoder's padding mask is the commonest of all, and the GPU stands idle while the others are tried.
    if queries != keys or (stop == stop[:, :1]).all():
        yield False, None, replace(whole, key_lengths=key_lengths)
    if queries != keys:
        return
    causal = bool(((stop <= place + 1) | blind).all())
    window = max(1, int((place + 1 - first).maximum(stop - place).masked_fill(blind, 0).max()))
    yield causal, None, whole
    yield causal, window, whole
    # A document starts where a query sees nothing before itself. A run of blind queries is a document too.
    starts = ((first == place) & ~blind) | (blind != blind.roll(1, 1)) | (place == 0)
    bounds = ([*row.nonzero()[:, 0].tolist(), queries] for row in starts)
    packed = Lengths.packed(([b - a for a, b in pairwise(row)] for row in bounds), queries)
    yield causal, None, packed
    yield causal, window, packed
    yield causal, None, replace(whole, key_lengths=key_lengths)


def _unexpanded(mask: Tensor) -> Tensor:
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


class MaskReader(Generic[T]):
    """Calls `read` with a batch's mask once, for all the layers that share it."""

    def __init__(self, read: Callable[..., T]) -> None:
        self._read, self.readings = read, 0
        self._latest: deque[tuple[Any, Any, Tensor | None, T]] = deque(maxlen=_REMEMBERED)

    def __call__(self, mask: Tensor, *arguments: int) -> T:
        with without_dispatch_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            owner = mask if mask._base is None else mask._base
            # torch counts writes to a tensor, but not NumPy's, nor in inference mode. There the values are compared.
            counted = mask.is_cuda and not mask.is_inference()
            contents = (mask.data_ptr(), mask.shape, mask.stride(), mask.dtype, counted and mask._version)
            view = (contents, arguments)
            for known, known_view, values, reading in self._latest:
                if known() is owner and known_view == view and (values is None or values.equal(_unexpanded(mask))):
                    return reading
            mask = _unexpanded(mask)
            reading = self._read(mask, *arguments)
            self.readings += 1
            self._latest.append((weakref.ref(owner, self._forget), view, None if counted else mask.clone(), reading))
            return reading

    def _forget(self, _: Any) -> None:
        """Drop the copies of masks that are gone, which would otherwise count as the model's memory."""
        # A new deque, since this can run in the middle of a look through the old one.
        self._latest = deque((entry for entry in self._latest if entry[0]() is not None), maxlen=_REMEMBERED)
