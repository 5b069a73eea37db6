"""Masks in linear memory: a span of keys for each query on each axis, and a mask_mod for what is no span."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from attnbench.attention.compat import TransformGetItemToIndex
from attnbench.attention.layout.order import upload
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Neighborhood, Pattern

_HOST = torch.device("cpu")
_PAIRS_IN_A_STRIP = 1 << 24

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
Shape = tuple[int, int, int, int]  # rows, heads, queries, keys


@dataclass(frozen=True)
class Span:
    """Query q sees key k if first[q] <= key[k] < stop[q]. Each is [1 or rows, tokens]."""

    key: Tensor
    first: Tensor
    stop: Tensor

    def to(self, device: torch.device) -> "Span":
        return Span(*(upload(x.int(), device) for x in (self.key, self.first, self.stop)))

    def take(self, index: Tensor) -> "Span":
        return Span(self.key[:, index], self.first[:, index], self.stop[:, index])


def segment_ids(lengths: Lengths) -> Tensor:
    """[rows, width]: which of `lengths.segments()` each slot belongs to."""
    return torch.repeat_interleave(torch.tensor([size for size, _ in lengths.segments()])).view(-1, lengths.width)


def real_tokens(lengths: Lengths) -> Tensor:
    """[rows, width]: False at padding."""
    return torch.arange(lengths.width) < torch.tensor([sum(row) for row in lengths.rows])[:, None]


def sequence_span(pattern: Pattern, lengths: Lengths, device: torch.device = _HOST) -> Span:
    """Give the keys that each query sees. Neither end of the span ever falls from one query to the next."""
    query = torch.arange(lengths.width, dtype=torch.int32, device=device)[None]
    if lengths.key_lengths:
        stop = upload(torch.tensor(lengths.key_lengths, dtype=torch.int32), device)[:, None].repeat(1, lengths.width)
        first = torch.zeros_like(stop)
    elif lengths.batching == "fixed":
        first, stop = torch.zeros_like(query), torch.full_like(query, lengths.keys)
    else:
        table, at = [], 0
        for size, real in lengths.segments():
            start, at = at % lengths.width, at + size
            table.append((size, start, start + size) if real else (size, lengths.width, 0))
        sizes, starts, stops = upload(torch.tensor(table, dtype=torch.int32).T.contiguous(), device)
        segment = torch.repeat_interleave(sizes, output_size=lengths.slots)
        first, stop = (x.index_select(0, segment).view(-1, lengths.width) for x in (starts, stops))
        # Padding sees itself alone: that is cheapest, and a query that sees nothing gives NaN.
        first, stop = first.minimum(query), stop.maximum(query + 1)
    if pattern.window:
        first, stop = first.maximum(query - (pattern.window - 1)), stop.minimum(query + pattern.window)
    if pattern.causal:
        stop = stop.minimum(query + 1)
    key = query if lengths.keys == lengths.width else torch.arange(lengths.keys, device=device)[None]
    return Span(key, first, stop)


def axis_span(size: int, kernel: int, dilation: int, stride: int, causal: bool) -> Span:
    """One axis of a neighborhood. Keys are numbered dilation group after group, which closes the gaps."""
    place, group = torch.arange(size) // dilation, torch.arange(size) % dilation
    group_sizes = group.bincount()
    base, count = (group_sizes.cumsum(0) - group_sizes)[group], group_sizes[group]
    leader = (place - place % stride + (stride - 1 if causal else stride // 2)).minimum(count - 1)
    if causal:
        first, stop = (leader - kernel + 1).clamp(min=0), place + 1
    else:
        first = (leader - kernel // 2).clamp(min=0).minimum(count - kernel)
        stop = first + kernel
    return Span((base + place)[None], (base + first)[None], (base + stop)[None])


def neighborhood_spans(neighborhood: Neighborhood) -> list[Span]:
    coordinates = torch.meshgrid([torch.arange(size) for size in neighborhood.grid], indexing="ij")
    return [axis_span(*axis).take(at.flatten()) for axis, at in zip(neighborhood.axes, coordinates, strict=True)]


def span_mask_mod(pattern: Pattern, lengths: Lengths, span: Span) -> MaskMod:
    """`causal`, `window` and the documents."""
    causal, window, first, stop = pattern.causal, pattern.window, span.first, span.stop

    def in_a_row(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        if window is None:
            return kv_idx <= q_idx
        return (q_idx - kv_idx < window) & (kv_idx <= q_idx if causal else kv_idx - q_idx < window)

    def in_a_document(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (kv_idx >= first[b, q_idx]) & (kv_idx < stop[b, q_idx])

    return in_a_row if lengths.of_keys.batching == "fixed" else in_a_document


def own_mask_mod(pattern: Pattern, lengths: Lengths, device: torch.device) -> MaskMod | None:
    """The user's mask_mod together with the pattern's rules, which count places from a document's start."""
    users, has_rules = pattern.mask_mod, pattern.sees(0, 0) is not None
    if not pattern.has_mask_mod or (lengths.batching == "fixed" and not has_rules):
        return users
    starts = real = None
    if lengths.batching != "fixed":
        starts, real = sequence_span(Pattern(), lengths, device).first, upload(real_tokens(lengths), device)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        start = 0 if starts is None else starts[b, q_idx]
        seen: Tensor = pattern.sees(q_idx - start, kv_idx - start) if has_rules else q_idx >= 0
        if users is not None:
            seen = seen & users(b, h, q_idx, kv_idx)
        return seen if real is None else seen | (~real[b, q_idx] & (q_idx == kv_idx))  # padding must see something

    return mask_mod


def whole_mask_mod(pattern: Pattern, lengths: Lengths, device: torch.device) -> MaskMod:
    """All that a pattern with a mask_mod hides."""
    own = own_mask_mod(pattern, lengths, device)
    assert own is not None
    if lengths.of_keys.batching == "fixed" and not pattern.limits_span:
        return own
    in_span = span_mask_mod(pattern, lengths, sequence_span(pattern, lengths, device))
    return lambda b, h, q_idx, kv_idx: in_span(b, h, q_idx, kv_idx) & own(b, h, q_idx, kv_idx)


def evaluated(mod: Callable[..., Tensor], indices: Sequence[Tensor], scores: Tensor | None = None) -> Tensor:
    """Call a mask_mod, or with `scores` a score_mod, for each row, head, query and key in `indices`."""
    first = [] if scores is None else [scores]
    for axis in reversed(range(4)):
        mod = torch.vmap(mod, in_dims=(*[0] * len(first), *(0 if each == axis else None for each in range(4))))
    with TransformGetItemToIndex():  # a mod indexes tensors with its arguments
        return mod(*first, *indices)


def mask_in_strips(mask_mod: MaskMod, shape: Shape, device: torch.device, multiple: int = 1) -> Iterator[Tensor]:
    """Its values for some queries at a time, with one row or head where it does not depend on them."""
    rows, heads, queries, keys = (torch.arange(size, device=device) for size in shape)
    probe = evaluated(mask_mod, (rows, heads, queries[:2], keys[:2]))
    rows, heads = (x if stride else x[:1] for x, stride in zip((rows, heads), probe.stride(), strict=False))
    step = max(1, _PAIRS_IN_A_STRIP // (len(rows) * len(heads) * len(keys) * multiple)) * multiple
    for strip in queries.split(step):
        yield evaluated(mask_mod, (rows, heads, strip, keys))


def dense_mask(pattern: Pattern, lengths: Lengths, device: torch.device, heads: int = 1) -> Tensor | None:
    """True where a query sees a key, in the smallest shape that broadcasts to [batch, heads, queries, keys]."""
    if pattern.has_mask_mod:
        shape = (len(lengths.rows), heads, lengths.width, lengths.keys)
        return torch.cat(list(mask_in_strips(whole_mask_mod(pattern, lengths, device), shape, device)), dim=2)
    if pattern.neighborhood:
        spans = neighborhood_spans(pattern.neighborhood)
    elif pattern.limits_span:
        hidden_anyway = pattern.hides_padding and lengths.batching == "padded"
        spans = [sequence_span(pattern, Lengths.fixed(1, lengths.width) if hidden_anyway else lengths, device)]
    elif lengths.batching == "packed":
        spans = [sequence_span(pattern, lengths, device)]
    elif lengths.of_keys.batching == "padded":
        visible = real_tokens(lengths.of_keys)
        visible[:, 0] = True  # even in a row that is all padding
        return upload(visible, device)[:, None, None]
    else:
        return None
    return reduce(torch.logical_and, (_dense(span.to(device)) for span in spans))[:, None]


def _dense(span: Span) -> Tensor:
    key = span.key[:, None, :]
    return (key >= span.first[:, :, None]) & (key < span.stop[:, :, None])
