"""Block masks for FlexAttention, worked out from spans: `create_block_mask` would visit every pair of tokens."""

import math
from functools import cache, reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask
from torch.nn.functional import pad

from attnbench.attention.layout.masks import (
    MaskMod,
    Shape,
    Span,
    axis_span,
    mask_in_strips,
    neighborhood_spans,
    sequence_span,
    span_mask_mod,
)
from attnbench.attention.layout.order import Order, gathered, upload
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Neighborhood, Pattern

BLOCK = 128
_UNSEEN = 1 << 30  # the coordinate of a padding key
# A tile's slots also pass through the projections and the MLP, which costs about as much as this many block pairs.
_COST_OF_A_TILE = 16

Tile = tuple[int, ...] | None  # None: the shape that touches the fewest blocks


def block_mask(pattern: Pattern, lengths: Lengths, device: torch.device, tile: Tile = None) -> BlockMask | None:
    if pattern.neighborhood:
        spans = _tiled_spans(pattern.neighborhood, tile)
        by_axis = zip(*(_blocks(span, BLOCK) for span in spans), strict=True)
        touched, filled = (upload(reduce(torch.logical_and, tables), device)[:, None] for tables in by_axis)
        slots = spans[0].key.shape[1]
        mask_mod = _neighborhood_mask_mod(spans, pattern.neighborhood, device)
        return _of_tables(touched, filled, (slots, slots), mask_mod)
    if lengths.of_keys.batching == "fixed" and not pattern.limits_span:
        return None
    span = sequence_span(pattern, lengths, device)
    return _of_span(span, (lengths.width, lengths.keys), span_mask_mod(pattern, lengths, span))


def block_mask_of_mod(mask_mod: MaskMod, shape: Shape, device: torch.device) -> BlockMask:
    """Make a mask_mod's BlockMask. This visits every pair, but holds only a strip of them at a time."""
    seen = []
    for strip in mask_in_strips(mask_mod, shape, device, BLOCK):
        blocks = pad(strip, (0, -shape[3] % BLOCK, 0, -strip.shape[2] % BLOCK))
        seen.append(blocks.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).sum((3, 5), dtype=torch.int32))
    counts = torch.cat(seen, dim=2)
    return _of_tables(counts > 0, counts == BLOCK * BLOCK, shape[2:], mask_mod)


def tensor_of_block_mask(mask: BlockMask, shape: Shape, device: torch.device) -> Tensor:
    """What FlexAttention's kernel sees: the full blocks, and of the partial ones what the mask_mod lets through."""

    def pairs_in(counts: Tensor, indices: Tensor) -> Tensor:
        columns = -(-mask.seq_lengths[1] // mask.BLOCK_SIZE[1])  # `shape` can be a corner of the mask
        listed = torch.arange(indices.shape[-1], device=device) < counts[..., None]
        # Entries beyond a row's count go to a spare column.
        table = listed.new_zeros(*counts.shape, columns + 1).scatter_(-1, indices.long().where(listed, columns), True)
        for axis, size, block in zip((2, 3), shape[2:], mask.BLOCK_SIZE, strict=True):
            table = table.index_select(axis, torch.arange(size, device=device) // block)
        return table

    if torch.compiler.is_compiling():
        seen = create_mask(mask.mask_mod, *shape, device=device)
    else:
        seen = torch.cat(list(mask_in_strips(mask.mask_mod, shape, device)), dim=2)
    seen = seen & pairs_in(mask.kv_num_blocks, mask.kv_indices)
    if mask.full_kv_num_blocks is None or mask.full_kv_indices is None:
        return seen
    return seen | pairs_in(mask.full_kv_num_blocks, mask.full_kv_indices)


def block_mask_of_tensor(mask: Tensor, shape: tuple[int, int, int, int]) -> BlockMask:
    """For a boolean mask that broadcasts to `shape`, which is [batch, heads, queries, keys]. It can be traced."""
    _, _, queries, keys = shape
    blocks = pad(mask.expand(-1, -1, -1, keys), (0, -keys % BLOCK, 0, -queries % BLOCK if mask.shape[2] > 1 else 0))
    blocks = blocks.unflatten(3, (-1, BLOCK)).unflatten(2, (-1, BLOCK if mask.shape[2] > 1 else 1))
    seen = blocks.sum((3, 5), dtype=torch.int32).expand(-1, -1, -(-queries // BLOCK), -1)
    whole = mask.expand(shape)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return whole[b, h, q_idx, kv_idx]

    return _of_tables(seen > 0, seen == blocks.shape[3] * BLOCK, (queries, keys), mask_mod)


def _of_tables(touched: Tensor, filled: Tensor, sizes: tuple[int, int], mask_mod: MaskMod) -> BlockMask:
    """The tables are [rows, heads, query blocks, key blocks]."""
    partial = touched & ~filled
    lists: dict[str, Any] = {}
    for name, table in {"kv": partial, "full_kv": filled, "q": partial.mT, "full_q": filled.mT}.items():
        lists[f"{name}_num_blocks"] = table.sum(-1, dtype=torch.int32).contiguous()
        lists[f"{name}_indices"] = table.int().argsort(dim=-1, descending=True, stable=True).int().contiguous()
    return BlockMask(seq_lengths=sizes, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=mask_mod, **lists)


def _of_span(span: Span, sizes: tuple[int, int], mask_mod: MaskMod) -> BlockMask:
    """A block of queries touches one run of key blocks, and fills a run inside it. So nothing needs sorting."""
    (queries, keys), device = sizes, span.first.device
    key_blocks = -(-keys // BLOCK)
    last = torch.arange(BLOCK - 1, queries + BLOCK - 1, BLOCK, device=device).clamp_(max=queries - 1)
    # The ends of both runs, in their order. A run is empty where its stop is not beyond its start.
    up = BLOCK - 1
    ends = [span.first[:, ::BLOCK], span.first[:, last] + up, span.stop[:, ::BLOCK], span.stop[:, last] + up]
    runs = torch.stack(ends).div_(BLOCK, rounding_mode="floor").clamp_(max=key_blocks)
    if queries % BLOCK:
        runs[1, :, -1] = key_blocks  # a block with fewer queries is never filled
    # No end ever falls, so the query blocks of a key block are runs too.
    columns = torch.arange(key_blocks, dtype=runs.dtype, device=device).expand(*runs.shape[:2], -1).contiguous()
    transposed = torch.searchsorted(runs, columns, right=True, out_int32=True).flip(0)
    lists = _listed("kv", runs, key_blocks) | _listed("q", transposed, len(last))
    return BlockMask(seq_lengths=sizes, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=mask_mod, **lists)


def _listed(name: str, runs: Tensor, blocks: int) -> dict[str, Any]:
    """BlockMask's counts and indices, of [4, rows, blocks] ends. Entries beyond a count are never read."""
    start, full_start, full_stop, stop = runs[:, :, None]
    full = (full_stop - full_start).clamp_(min=0)
    place = torch.arange(blocks, dtype=torch.int32, device=runs.device)
    partial = (start[..., None] + place).contiguous()
    partial.addcmul_(partial >= full_start[..., None], full[..., None])
    return {
        f"{name}_num_blocks": (stop - start - full).clamp_(min=0),
        f"{name}_indices": partial.clamp_(max=blocks - 1),
        f"full_{name}_num_blocks": full,
        f"full_{name}_indices": (full_start[..., None] + place).clamp_(max=blocks - 1),
    }


def _blocks(span: Span, size: int) -> tuple[Tensor, Tensor]:
    """For [rows, query blocks, key blocks]: whether some pair may be visible, and whether all are."""

    def blocked(x: Tensor, fill: int) -> Tensor:
        return pad(x, (0, -x.shape[1] % size), value=fill).view(len(x), -1, size)

    key = blocked(span.key, _UNSEEN)
    lowest, highest = key.amin(2)[:, None], key.amax(2)[:, None]
    highest_real = key.masked_fill(key == _UNSEEN, -1).amax(2)[:, None]
    stop = blocked(span.stop, 0)
    touched = (blocked(span.first, _UNSEEN).amin(2)[..., None] <= highest_real) & (lowest < stop.amax(2)[..., None])
    filled = (blocked(span.first, 0).amax(2)[..., None] <= lowest) & (highest < stop.amin(2)[..., None])
    return touched, filled


def _neighborhood_mask_mod(spans: list[Span], neighborhood: Neighborhood, device: torch.device) -> MaskMod:
    # The kernel evaluates this for every pair, so all axes are compared at once. Each has a field of one integer,
    # topped by a guard bit that survives a subtraction only if that axis' difference is not negative.
    keys, firsts, lasts = (torch.zeros_like(spans[0].key[0]) for _ in range(3))
    guards = shift = 0
    for span, size in zip(spans, neighborhood.grid, strict=True):
        keys += span.key[0].clamp(max=size) << shift
        firsts += span.first[0] << shift
        lasts += (span.stop[0] - 1) << shift
        shift += size.bit_length() + 1
        guards += 1 << (shift - 1)
    dtype = torch.int32 if shift < 32 else torch.int64
    keys, below, above = (upload(x.to(dtype), device) for x in (keys, guards - firsts, guards + lasts))

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        at = keys[kv_idx]
        return (below[q_idx] + at) & (above[q_idx] - at) & guards == guards

    return mask_mod


def tile_order(neighborhood: Neighborhood, lengths: Lengths, device: torch.device, tile: Tile = None) -> Order:
    """Make each block a compact tile of the grid. In raster order, a window would touch many more blocks."""
    tokens = _tile_tokens(neighborhood, tile)
    row_starts = torch.arange(len(lengths.rows))[:, None] * lengths.width
    return gathered((tokens + row_starts).masked_fill(tokens < 0, -1), lengths, device)


def _tiled_spans(neighborhood: Neighborhood, tile: Tile) -> list[Span]:
    tokens = _tile_tokens(neighborhood, tile)
    # As a query, padding stands in for the first token of its tile, which adds no block.
    stand_ins = tokens.where(tokens >= 0, tokens[::BLOCK].repeat_interleave(BLOCK))
    spans = [span.take(stand_ins) for span in neighborhood_spans(neighborhood)]
    return [Span(span.key.masked_fill(tokens < 0, _UNSEEN), span.first, span.stop) for span in spans]


@cache
def _tile_tokens(neighborhood: Neighborhood, tile: Tile) -> Tensor:
    """The token in each slot, tile after tile, with -1 where a tile is not full."""
    tokens = torch.arange(neighborhood.tokens).view(neighborhood.grid)
    ranks = [axis_span(*axis).key[0].argsort() for axis in neighborhood.axes]
    shape = tile or _tile_shape(neighborhood)
    for axis, (rank, side) in enumerate(zip(ranks, shape, strict=True)):
        along = tokens.index_select(axis, rank).movedim(axis, -1)
        tokens = pad(along, (0, -len(rank) % side), value=-1).unflatten(-1, (-1, side)).movedim(-2, axis)
    tiles = tokens.reshape(-1, math.prod(shape))
    return pad(tiles, (0, BLOCK - tiles.shape[1]), value=-1).flatten()


def _tile_shape(neighborhood: Neighborhood) -> tuple[int, ...]:
    if len(neighborhood.grid) == 1:
        return (BLOCK,)
    pairs = []
    for axis in neighborhood.axes:
        span = axis_span(*axis)
        span = span.take(span.key[0].argsort())
        pairs.append({side: int(_blocks(span, side)[0].sum()) for side in range(1, min(axis[0], BLOCK) + 1)})

    def cost(shape: tuple[int, ...]) -> int:
        tiles = math.prod(-(-size // side) for size, side in zip(neighborhood.grid, shape, strict=True))
        return math.prod(axis[side] for axis, side in zip(pairs, shape, strict=True)) + _COST_OF_A_TILE * tiles

    return min((shape for shape in product(*pairs) if math.prod(shape) <= BLOCK), key=cost)
