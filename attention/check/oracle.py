"""Attention by its definition, a slice of queries at a time. It shares no mask code with the backends."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

from attnbench.attention.backend import Backend, Limits, Plan
from attnbench.attention.layout.masks import evaluated
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Buckets, Pattern
from attnbench.attention.problem import Problem

_SCORES_IN_A_SLICE = 1 << 25
_PADDING = -1
_ALL = slice(0, None)
_FEATURES = frozenset(
    {"causal", "window", "padded", "packed", "bias", "mask", "neighborhood", "linear", "gqa", "cross", "padded_keys"}
    | {"softcap", "sinks", "alibi", "score_mod"}
)


def window_of(index: int, size: int, kernel: int, dilation: int, stride: int, causal: bool) -> range:
    """The coordinates that a query at `index` sees along one axis of a neighborhood."""
    peers = range(index % dilation, size, dilation)
    place = peers.index(index)
    block = place // stride * stride  # the queries of one stride share a window
    if causal:
        end = min(block + stride, len(peers))
        return peers[max(0, end - kernel) : place + 1]
    start = min(max(0, block + stride // 2 - kernel // 2), len(peers) - kernel)
    return peers[start : start + kernel]


class Visibility:
    """Which keys each query sees."""

    def __init__(self, pattern: Pattern, lengths: Lengths, device: torch.device) -> None:
        self.pattern, self.lengths, self.device = pattern, lengths, device
        documents = torch.full((len(lengths.rows), lengths.width), _PADDING)
        places = torch.zeros_like(documents)  # of each token in its document
        for row, sizes in enumerate(lengths.rows):
            start = 0
            for number, size in enumerate(sizes):
                documents[row, start : start + size] = number
                places[row, start : start + size] = torch.arange(size)
                start += size
        self.documents, self.places = documents.to(device), places.to(device)
        self.real = self.documents != _PADDING
        self.real_keys = self.real
        if lengths.key_width or lengths.key_lengths:
            counts = torch.tensor(lengths.key_lengths or [lengths.keys] * len(lengths.rows), device=device)
            self.real_keys = torch.arange(lengths.keys, device=device) < counts[:, None]
        self.window_ends = []
        for axis in pattern.neighborhood.axes if pattern.neighborhood else ():
            windows = [window_of(index, *axis) for index in range(axis[0])]
            self.window_ends.append(torch.tensor([(window[0], window[-1]) for window in windows], device=device))

    def __call__(self, rows: slice, queries: slice, keys: slice = _ALL) -> Tensor:
        """[rows or 1, queries, keys]"""
        query = torch.arange(self.lengths.width, device=self.device)[queries, None]
        key = torch.arange(self.lengths.keys, device=self.device)[None, keys]
        seen = torch.ones(len(query), key.shape[1], dtype=torch.bool, device=self.device)
        if self.pattern.causal:
            seen &= key <= query
        if self.pattern.window:
            seen &= (key - query).abs() < self.pattern.window
        if neighborhood := self.pattern.neighborhood:
            for axis in reversed(range(len(neighborhood.grid))):
                size, dilation = neighborhood.grid[axis], neighborhood.dilation[axis]
                here, there, ends = query % size, key % size, self.window_ends[axis]
                seen &= (ends[here, 0] <= there) & (there <= ends[here, 1]) & (there % dilation == here % dilation)
                query, key = query // size, key // size
        ruled = self.pattern.sees(self.places[rows, queries, None], self.places[rows, None, keys])
        seen = seen[None] if ruled is None else seen & ruled
        if self.lengths.key_lengths:
            return seen & self.real_keys[rows, None, keys]
        if self.lengths.batching == "fixed":
            return seen
        return seen & (self.documents[rows, queries, None] == self.documents[rows, None, keys])

    def blocks(self, rows: slice, pairs: int) -> list[tuple[slice, slice]]:
        """Cut the queries into slices, each with the keys from the first that it sees to the last.

        A block holds at most so many pairs. Visiting all keys would take minutes for a long row of short documents.
        """
        width, keys = self.lengths.width, self.lengths.keys
        if (step := max(1, pairs // keys)) >= width:
            return [(_ALL, _ALL)]
        starts = range(0, width, step)
        seen = (self(rows, slice(start, start + step)).flatten(0, 1).any(0).byte() for start in starts)
        ends = torch.stack([torch.stack([x.argmax(), keys - x.flip(0).argmax()]) for x in seen]).tolist()
        blocks: list[tuple[slice, slice]] = []
        for start, (first, stop) in zip(starts, ends, strict=True):
            block = slice(start, start + step), slice(first, stop)
            if blocks:
                queries, before = blocks[-1]
                joined = slice(queries.start, start + step), slice(min(first, before.start), max(stop, before.stop))
                if math.prod(each.stop - each.start for each in joined) <= pairs:
                    block = joined
                    blocks.pop()
            blocks.append(block)
        return blocks


@dataclass(frozen=True)
class Kept:
    """What dropout did to the weights of some keys. Those of the others stay as they are."""

    keys: Tensor  # [count]
    gains: Tensor  # [rows, heads, queries, count]: zero, or 1 / (1 - rate)

    def take(self, rows: slice) -> "Kept":
        return Kept(self.keys, self.gains[rows])


@dataclass(eq=False)
class Oracle(Backend):
    """In float64 this is the truth. In a lower dtype it is the plain formula, whose error sets the tolerance."""

    name = "oracle"
    summary = "the definition"
    may_get_patterns = False
    limits = Limits({"cpu": _FEATURES, "cuda": _FEATURES})

    dtype: torch.dtype | None = torch.float64  # None: that of the inputs
    hold_normaliser: bool = False  # so that gradients flow through the numerator alone
    kept: Kept | None = None
    first_row: int = 0  # of the batch, where it gets only some rows: a mod may depend on the row

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        return replace(plan, state=Visibility(problem.pattern, lengths, problem.device))

    def bind(self, plan: Plan, operands: dict[str, Any]) -> Plan:
        return replace(plan, **operands)

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        batch, width, heads, _ = q.shape
        pairs = _SCORES_IN_A_SLICE // heads
        row_step = max(1, pairs // (width * k.shape[1]))
        # Slices add up their gradients in a wide type, as one large matmul would.
        wide = torch.promote_types(self.dtype or q.dtype, torch.float32)
        k, v = k.to(wide), v.to(wide)
        plan = plan if plan.bias is None else replace(plan, bias=plan.bias.to(wide))
        outputs = []
        by_rows = zip(range(0, batch, row_step), *(x.split(row_step) for x in (q, k, v)), strict=True)
        for row, row_q, row_k, row_v in by_rows:
            rows = slice(row, row + row_step)
            parts = []
            blocks = plan.state.blocks(rows, pairs)
            split = row_q.split([len(range(width)[queries]) for queries, _ in blocks], dim=1)
            for part, (queries, keys) in zip(split, blocks, strict=True):
                arguments = (part, row_k[:, keys], row_v[:, keys], plan, rows, queries, keys)
                parts.append(checkpoint(self._attend, *arguments, use_reentrant=False, preserve_rng_state=False))
            outputs.append(torch.cat(parts, dim=1))
        return torch.cat(outputs).to(q.dtype)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan, rows: slice, queries: slice, keys: slice) -> Tensor:
        dtype, bias = self.dtype or q.dtype, plan.bias
        if plan.pattern.score == "linear" and dtype == torch.float16:
            dtype = torch.float32  # its sums overflow fp16
        kv_head = torch.arange(q.shape[2], device=q.device) // (q.shape[2] // k.shape[2])
        if q.shape[2] != k.shape[2]:
            k, v = k[:, :, kv_head], v[:, :, kv_head]
        seen = plan.state(rows, queries, keys)[:, None]
        if plan.mask is not None:
            seen = seen & _part(plan.mask, rows, queries, keys)
        with torch.autocast(q.device.type, enabled=False):
            scores = torch.einsum("bqhd,bkhd->bhqk", q.to(dtype), k.to(dtype))
            if plan.pattern.score == "linear":
                weights = scores * seen
                normaliser = (weights.detach() if self.hold_normaliser else weights).sum(-1)
                return torch.einsum("bhqk,bkhd->bqhd", weights, v.to(dtype)).div(normaliser.mT[..., None])
            scores = scores * plan.scale
            starts = (self.first_row + rows.start, 0, queries.start, keys.start)
            indices = [start + torch.arange(n, device=q.device) for start, n in zip(starts, scores.shape, strict=True)]
            if plan.softcap:
                scores = plan.softcap * torch.tanh(scores / plan.softcap)
            if plan.alibi_slopes is not None:
                distance = (indices[2][:, None] - indices[3]).abs()
                scores = scores - (plan.alibi_slopes.double()[:, None, None] * distance).to(dtype)
            if bias is not None:
                scores = scores + _bias(bias, plan, rows, queries, keys).to(dtype)
            if plan.score_mod is not None:
                scores = evaluated(plan.score_mod, indices, scores).to(dtype)
            if bias is not None or plan.score_mod is not None:
                seen = seen & ~scores.isneginf()
            if plan.pattern.mask_mod is not None:
                seen = seen & evaluated(plan.pattern.mask_mod, indices)
            # A query that sees nothing gives zeros, as in PyTorch. That is done to its output, since every pass over
            # the scores adds to the time of the check.
            blind = ~seen.any(-1, keepdim=True)
            scores = torch.where(seen, scores, torch.where(blind, 0, float("-inf")).to(dtype))
            softmax = _HeldSoftmax.apply if self.hold_normaliser else partial(torch.softmax, dim=-1)
            if plan.sinks is None:
                weights = softmax(scores)
            else:
                sinks = plan.sinks.to(dtype)[:, None, None].expand(*scores.shape[:3], 1)
                weights = softmax(torch.cat([scores, sinks], dim=-1))[..., :-1]
            if self.kept:
                inside = (self.kept.keys >= keys.start) & (self.kept.keys < keys.start + k.shape[1])
                gains = self.kept.gains[rows, :, queries][..., inside].to(weights.dtype)
                weights = weights * torch.ones_like(weights).index_copy_(3, self.kept.keys[inside] - keys.start, gains)
            return torch.einsum("bhqk,bkhd->bqhd", weights, v.to(dtype)).mul(~blind.transpose(1, 2))


class _HeldSoftmax(torch.autograd.Function):
    """A softmax whose gradient treats the normaliser as a constant."""

    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        ctx.save_for_backward(weights := scores.softmax(-1))
        return weights

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient * ctx.saved_tensors[0]


def _bias(bias: Tensor, plan: Plan, rows: slice, queries: slice, keys: slice) -> Tensor:
    buckets = plan.pattern.bias
    if not isinstance(buckets, Buckets):
        return _part(bias, rows, queries, keys)
    reach = buckets.max_distance
    rule = torch.tensor([buckets.of(distance) for distance in range(-reach, reach + 1)], device=bias.device)
    position = torch.arange(plan.width, device=bias.device)
    distance = position[None, keys] - position[queries, None]
    return embedding(rule[distance.clamp(-reach, reach) + reach], bias).permute(2, 0, 1)


def _part(x: Tensor, rows: slice, queries: slice, keys: slice) -> Tensor:
    """A slice of something that broadcasts to [batch, heads, queries, keys]."""
    return x[tuple(part if size > 1 else _ALL for part, size in zip((rows, _ALL, queries, keys), x.shape, strict=True))]
