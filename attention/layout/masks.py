"""Masks in linear memory: on each axis, every query sees one unbroken span of keys."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from attnbench.attention.layout.order import upload
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Neighborhood, Pattern

_HOST = torch.device("cpu")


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
    """Neither end of the span ever falls from one query to the next. Only the documents' sizes are uploaded."""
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
    return Span(
        query if lengths.keys == lengths.width else torch.arange(lengths.keys, device=device)[None], first, stop
    )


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


def dense_mask(pattern: Pattern, lengths: Lengths, device: torch.device) -> Tensor | None:
    """True where a query sees a key, in the smallest shape that broadcasts to [batch, heads, queries, keys]."""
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
