"""Softmax attention with a trained bias that depends on the distance alone, and is constant beyond some reach.

This is FlashAttention's tiling. Tiles far from the diagonal add one number, and give its gradient one sum. Only the few
near it look up each distance, and sum their gradient along diagonals. `relative_bias` is [heads, 2 * centre + 1], with
the bias of `key - query` at `centre + key - query`. Scores are kept in units of log2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnbench.attention.kernels.tiles import Tiles, connect, document, is_roomy, load, locate, padded, store, strided

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _near_tiles(
    first: tl.tensor, length: tl.tensor, reach: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Where the near tiles start and stop, and how many are far and near. A last one that is not full is near."""
    whole = length // COLUMNS
    start = tl.maximum(first - reach + 1, 0) // COLUMNS
    stop = tl.minimum(tl.cdiv(first + ROWS - 1 + reach, COLUMNS), whole)
    far = whole - (stop - start)
    return start, stop, far, tl.cdiv(length, COLUMNS) - far


@triton.jit
def _entry(corner: tl.tensor, centre: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Find the entry for a tile's distance at [0, 0]. A tile beyond the relative bias moves to its constant end."""
    return tl.minimum(tl.maximum(centre + corner, SIZE), 2 * centre - SIZE)


@triton.jit
def _weigh(
    scores: tl.tensor, factor: tl.tensor, shift: tl.tensor, values: tl.tensor, running: tl.tuple
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax of `scores * factor + shift`."""
    output, highest, total = running
    new_highest = tl.maximum(highest, tl.max(scores, 1) * factor + shift)
    weights = tl.exp2(scores * factor - (new_highest - shift)[:, None])
    decay = tl.exp2(highest - new_highest)
    output = tl.dot(weights.to(values.dtype), values, output * decay[:, None])
    return output, new_highest, total * decay + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["blocks", "tokens"])
def _fused_bias_forward(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    lse: tl.tensor,
    relative_bias: tl.tensor,
    cu_seqlens: tl.tensor,
    blocks: tl.tensor,
    tokens: tl.tensor,
    centre: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, head = tl.program_id(0) % blocks * ROWS, tl.program_id(1)
    start, length = document(cu_seqlens, tl.program_id(0) // blocks)
    if first >= length:
        return
    key_rows, value_rows = locate(k, start, head), locate(v, start, head)
    relative_bias += head * (2 * centre + 1)
    channels, query = tl.arange(0, PADDED_DIM), first + tl.arange(0, ROWS)
    queries = load(locate(q, start, head), first, length, channels, ROWS, DIM)
    factor = scale * _LOG2_E
    behind, ahead = tl.load(relative_bias) * _LOG2_E, tl.load(relative_bias + 2 * centre) * _LOG2_E
    near_start, near_stop, far_count, near_count = _near_tiles(first, length, reach, ROWS, COLUMNS)

    output = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    highest, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    for step in range(far_count):
        at = tl.where(step < near_start, step, step + near_stop - near_start) * COLUMNS
        scores = tl.dot(queries, tl.trans(load(key_rows, at, length, channels, COLUMNS, DIM)))
        values = load(value_rows, at, length, channels, COLUMNS, DIM)
        bias = tl.where(step < near_start, behind, ahead)
        output, highest, total = _weigh(scores, factor, bias, values, (output, highest, total))
    distances = tl.arange(0, COLUMNS)[None, :] - tl.arange(0, ROWS)[:, None]
    for step in tl.range(near_start, near_start + near_count, num_stages=2):
        at = tl.where(step < near_stop, step, length // COLUMNS) * COLUMNS
        key = at + tl.arange(0, COLUMNS)
        scores = tl.dot(queries, tl.trans(load(key_rows, at, length, channels, COLUMNS, DIM))) * scale
        scores += tl.load(relative_bias + _entry(at - first, centre, max(ROWS, COLUMNS)) + distances)
        scores = tl.where(key[None, :] < length, scores, float("-inf"))
        values = load(value_rows, at, length, channels, COLUMNS, DIM)
        output, highest, total = _weigh(scores, _LOG2_E, 0.0, values, (output, highest, total))
    store(locate(out, start, head), first, length, channels, output / total[:, None], DIM)
    tl.store(lse + head.to(tl.int64) * tokens + start + query, highest + tl.log2(total), mask=query < length)


@triton.jit
def _add_diagonals(corner: tl.tensor, tile: tl.tensor) -> None:
    """`corner` is the address for tile[0, 0]. With row i rolled left by i, diagonals become pieces of columns."""
    ROWS: tl.constexpr = tile.shape[0]
    COLUMNS: tl.constexpr = tile.shape[1]
    column = tl.arange(0, COLUMNS)
    source = tl.arange(0, ROWS)[:, None] + column[None, :]
    rolled = tl.gather(tile, source % COLUMNS, 1)
    for lap in tl.static_range((ROWS + COLUMNS - 2) // COLUMNS + 1):
        sums = tl.sum(tl.where(source // COLUMNS == lap, rolled, 0.0), 0)
        tl.atomic_add(corner + column - lap * COLUMNS, sums, mask=lap * COLUMNS - column < ROWS, sem="relaxed")


@triton.jit(do_not_specialize=["blocks", "tokens"])
def _fused_bias_dq(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    d_out: tl.tuple,
    dq: tl.tuple,
    lse: tl.tensor,
    means: tl.tensor,
    relative_bias: tl.tensor,
    d_line: tl.tensor,
    cu_seqlens: tl.tensor,
    blocks: tl.tensor,
    tokens: tl.tensor,
    centre: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute dq, the relative bias's gradient, and `means`: the weighted mean of each query's weight gradients."""
    first, head = tl.program_id(0) % blocks * ROWS, tl.program_id(1)
    start, length = document(cu_seqlens, tl.program_id(0) // blocks)
    if first >= length:
        return
    key_rows, value_rows = locate(k, start, head), locate(v, start, head)
    relative_bias += head * (2 * centre + 1)
    d_line += head * (2 * centre + 1)
    channels, query = tl.arange(0, PADDED_DIM), first + tl.arange(0, ROWS)
    queries = load(locate(q, start, head), first, length, channels, ROWS, DIM)
    gradient = load(locate(d_out, start, head), first, length, channels, ROWS, DIM)
    mean = tl.sum(gradient.to(tl.float32) * load(locate(out, start, head), first, length, channels, ROWS, DIM), 1)
    own = head.to(tl.int64) * tokens + start + query
    tl.store(means + own, mean, mask=query < length)
    log_total = tl.load(lse + own, mask=query < length, other=float("inf"))
    factor = scale * _LOG2_E
    behind, ahead = tl.load(relative_bias) * _LOG2_E, tl.load(relative_bias + 2 * centre) * _LOG2_E
    near_start, near_stop, far_count, near_count = _near_tiles(first, length, reach, ROWS, COLUMNS)

    d_queries = tl.zeros((ROWS, PADDED_DIM), tl.float32)
    d_behind, d_ahead = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for step in range(far_count):
        at = tl.where(step < near_start, step, step + near_stop - near_start) * COLUMNS
        keys = load(key_rows, at, length, channels, COLUMNS, DIM)
        shift = tl.where(step < near_start, behind, ahead) - log_total
        weights = tl.exp2(tl.dot(queries, tl.trans(keys)) * factor + shift[:, None])
        d_weights = tl.dot(gradient, tl.trans(load(value_rows, at, length, channels, COLUMNS, DIM)))
        d_scores = weights * (d_weights - mean[:, None])
        d_queries = tl.dot(d_scores.to(keys.dtype), keys, d_queries)
        d_bias = tl.sum(d_scores, 1)
        d_behind += tl.where(step < near_start, d_bias, 0.0)
        d_ahead += tl.where(step < near_start, 0.0, d_bias)
    tl.atomic_add(d_line, tl.sum(d_behind), sem="relaxed")
    tl.atomic_add(d_line + 2 * centre, tl.sum(d_ahead), sem="relaxed")
    distances = tl.arange(0, COLUMNS)[None, :] - tl.arange(0, ROWS)[:, None]
    for step in tl.range(near_start, near_start + near_count, num_stages=2):
        at = tl.where(step < near_stop, step, length // COLUMNS) * COLUMNS
        key = at + tl.arange(0, COLUMNS)
        keys = load(key_rows, at, length, channels, COLUMNS, DIM)
        scores = tl.dot(queries, tl.trans(keys)) * scale + tl.load(
            relative_bias + _entry(at - first, centre, max(ROWS, COLUMNS)) + distances
        )
        weights = tl.where(key[None, :] < length, tl.exp2(scores * _LOG2_E - log_total[:, None]), 0.0)
        d_weights = tl.dot(gradient, tl.trans(load(value_rows, at, length, channels, COLUMNS, DIM)))
        d_scores = weights * (d_weights - mean[:, None])
        d_queries = tl.dot(d_scores.to(keys.dtype), keys, d_queries)
        _add_diagonals(d_line + _entry(at - first, centre, max(ROWS, COLUMNS)), d_scores)
    store(locate(dq, start, head), first, length, channels, d_queries * scale, DIM)


@triton.jit
def _pull(
    scores: tl.tensor, values: tl.tensor, queries: tl.tensor, gradient: tl.tensor, mean: tl.tensor, running: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """What one tile of queries adds to the gradients of keys and values. `scores` is [keys, queries], normalised."""
    d_keys, d_values = running
    weights = tl.exp2(scores)
    d_values = tl.dot(weights.to(gradient.dtype), gradient, d_values)
    d_scores = weights * (tl.dot(values, tl.trans(gradient)) - mean[None, :])
    return tl.dot(d_scores.to(queries.dtype), queries, d_keys), d_values


@triton.jit(do_not_specialize=["blocks", "tokens"])
def _fused_bias_dkv(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    d_out: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    lse: tl.tensor,
    means: tl.tensor,
    relative_bias: tl.tensor,
    cu_seqlens: tl.tensor,
    blocks: tl.tensor,
    tokens: tl.tensor,
    centre: tl.tensor,
    reach: tl.tensor,
    scale: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, head = tl.program_id(0) % blocks * ROWS, tl.program_id(1)
    start, length = document(cu_seqlens, tl.program_id(0) // blocks)
    if first >= length:
        return
    query_rows, gradient_rows = locate(q, start, head), locate(d_out, start, head)
    relative_bias += head * (2 * centre + 1)
    lse += head.to(tl.int64) * tokens + start
    means += head.to(tl.int64) * tokens + start
    channels = tl.arange(0, PADDED_DIM)
    keys = load(locate(k, start, head), first, length, channels, ROWS, DIM)
    values = load(locate(v, start, head), first, length, channels, ROWS, DIM)
    factor = scale * _LOG2_E
    behind, ahead = tl.load(relative_bias) * _LOG2_E, tl.load(relative_bias + 2 * centre) * _LOG2_E
    near_start, near_stop, far_count, near_count = _near_tiles(first, length, reach, ROWS, COLUMNS)

    d_keys, d_values = tl.zeros((ROWS, PADDED_DIM), tl.float32), tl.zeros((ROWS, PADDED_DIM), tl.float32)
    for step in range(far_count):
        at = tl.where(step < near_start, step, step + near_stop - near_start) * COLUMNS
        query = at + tl.arange(0, COLUMNS)
        queries = load(query_rows, at, length, channels, COLUMNS, DIM)
        shift = tl.where(step < near_start, ahead, behind) - tl.load(lse + query)
        scores = tl.dot(keys, tl.trans(queries)) * factor + shift[None, :]
        gradient = load(gradient_rows, at, length, channels, COLUMNS, DIM)
        d_keys, d_values = _pull(scores, values, queries, gradient, tl.load(means + query), (d_keys, d_values))
    distances = tl.arange(0, COLUMNS)[None, :] - tl.arange(0, ROWS)[:, None]
    for step in tl.range(near_start, near_start + near_count, num_stages=1):
        at = tl.where(step < near_stop, step, length // COLUMNS) * COLUMNS
        query = at + tl.arange(0, COLUMNS)
        queries = load(query_rows, at, length, channels, COLUMNS, DIM)
        scores = tl.dot(keys, tl.trans(queries)) * scale + tl.load(
            relative_bias + _entry(first - at, centre, max(ROWS, COLUMNS)) - distances
        )
        scores = scores * _LOG2_E - tl.load(lse + query, mask=query < length, other=float("inf"))[None, :]
        gradient = load(gradient_rows, at, length, channels, COLUMNS, DIM)
        mean = tl.load(means + query, mask=query < length, other=0.0)
        d_keys, d_values = _pull(scores, values, queries, gradient, mean, (d_keys, d_values))
    store(locate(dk, start, head), first, length, channels, d_keys * scale, DIM)
    store(locate(dv, start, head), first, length, channels, d_values, DIM)


def tiles_for(kernel: triton.JITFunction, dim: int, device: torch.device) -> Tiles:
    """The fastest of a dozen shapes on an H200, at 4 × 4096 and at 32 × 512 tokens."""
    if not is_roomy(device):
        return Tiles(64, 32, 4, 2)
    if dim > 64:
        return Tiles(64, 64, 4, 2) if kernel is _fused_bias_forward else Tiles(64, 32, 4, 3)
    return Tiles(64, 64, 4, 3) if kernel is _fused_bias_dkv else Tiles(64, 32, 4, 4, registers=128)


def _run(
    kernel: triton.JITFunction,
    rows: list[Tensor],
    others: list[Tensor],
    cu_seqlens: Tensor,
    max_seqlen: int,
    centre: int,
    reach: int,
    scale: float,
) -> None:
    tokens, heads, dim = rows[0].shape
    tiles = tiles_for(kernel, dim, cu_seqlens.device)
    blocks = -(-max_seqlen // tiles.rows)
    kernel[blocks * (len(cu_seqlens) - 1), heads](
        *strided(*rows),
        *others,
        cu_seqlens,
        blocks,
        tokens,
        centre,
        reach,
        scale,
        dim,
        padded(dim),
        **tiles.launch,
    )


@torch.library.custom_op("attnbench::fused_bias", mutates_args=())
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    relative_bias: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    reach: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The output, and [heads, tokens] logarithms of softmax's denominators."""
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)
    shared = (cu_seqlens, max_seqlen, relative_bias.shape[1] // 2, reach, scale)
    _run(_fused_bias_forward, [q, k, v, out], [lse, relative_bias.contiguous()], *shared)
    return out, lse


@torch.library.custom_op("attnbench::fused_bias_backward", mutates_args=())
def backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    relative_bias: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    reach: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, k, v and the relative bias. The far tiles' go to the relative bias's two ends."""
    dq, dk, dv = (q.new_empty(q.shape) for _ in range(3))
    means, relative_bias, d_line = (
        torch.empty_like(lse),
        relative_bias.contiguous(),
        relative_bias.new_zeros(relative_bias.shape),
    )
    shared = (cu_seqlens, max_seqlen, relative_bias.shape[1] // 2, reach, scale)
    _run(_fused_bias_dq, [q, k, v, out, d_out, dq], [lse, means, relative_bias, d_line], *shared)
    _run(_fused_bias_dkv, [q, k, v, d_out, dk, dv], [lse, means, relative_bias], *shared)
    return dq, dk, dv, d_line


connect(forward, backward, trained=4)
