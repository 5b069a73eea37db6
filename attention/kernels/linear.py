"""Causal linear attention with its normaliser.

With g = d_out / z and t = -(g · out), the output and all three gradients are one scan, Σ_j (a_i · b_j + term) c_j:

    result   a  b  c   j      term
    out      q  k  v   ≤ i             over z_i = Σ_j q_i · k_j
    dq       g  v  k   ≤ i    t_i
    dk       v  g  q   ≥ i    t_j
    dv       k  q  g   ≥ i

A program walks through a document in chunks. Inside a chunk it forms the pairs; for the rest it keeps Σ b ⊗ c on the
chip. Where that makes too few programs to fill the GPU, documents are cut into segments, whose sums are taken first.
"""

from functools import cache
from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnbench.attention.kernels.tiles import Tiles, connect, document, is_roomy, load, locate, padded, store, strided

Result = Literal["out", "dq", "dk", "dv"]

_PROGRAMS_FOR_A_PROCESSOR = 3
_MAX_SEGMENTS = 32  # each adds up the sums of all before it
_SEGMENT_STEP = 256
_ROWS_TO_SCALE = 32


@triton.jit
def _widened(x: tl.tensor) -> tl.tensor:
    """Sums overflow fp16. TF32 has its mantissa, and the range of fp32."""
    if x.dtype == tl.float16:
        x = x.to(tl.float32)
    return x


@triton.jit
def _absorb(
    b: tl.tensor, c: tl.tensor, terms: tl.tensor, state: tl.tensor, plain: tl.tensor, RESULT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Add a chunk to Σ b ⊗ c, and to the plain sum that the normaliser or the term needs."""
    if RESULT == "out":
        plain += tl.sum(b.to(tl.float32), 0)
    elif RESULT == "dq":
        plain += tl.sum(c.to(tl.float32), 0)
    elif RESULT == "dk":
        plain += tl.sum(c * terms[:, None], 0)
    return tl.dot(tl.trans(b), c, state), plain


@triton.jit(do_not_specialize=["heads", "tokens", "segments", "segment_size"])
def _fused_linear_scan(
    a: tl.tuple,
    b: tl.tuple,
    c: tl.tuple,
    result: tl.tuple,
    per_token: tl.tensor,
    sums: tl.tensor,
    cu_seqlens: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    segments: tl.tensor,
    segment_size: tl.tensor,
    RESULT: tl.constexpr,
    SUMS_ONLY: tl.constexpr,
    B_DIM: tl.constexpr,
    PADDED_B_DIM: tl.constexpr,
    C_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """`per_token` is [heads, tokens]: z, which `out` writes, or t. A program takes COLUMNS of c's channels."""
    BACKWARDS: tl.constexpr = RESULT == "dk" or RESULT == "dv"
    PARTS: tl.constexpr = (C_DIM + COLUMNS - 1) // COLUMNS
    PLAIN: tl.constexpr = PADDED_B_DIM if RESULT == "out" else COLUMNS
    SLOT: tl.constexpr = PADDED_B_DIM * COLUMNS + PLAIN
    lane, place = tl.program_id(0) % (heads * PARTS), tl.program_id(0) // (heads * PARTS)
    head, part, segment = lane // PARTS, lane % PARTS, place % segments
    start, length = document(cu_seqlens, place // segments)
    last_segment = tl.cdiv(length, segment_size) - 1
    if segment > last_segment:
        return
    if SUMS_ONLY:  # noqa: SIM102 (decided when compiling)
        if segment == (0 if BACKWARDS else last_segment):
            return
    a_rows, b_rows, c_rows = locate(a, start, head), locate(b, start, head), locate(c, start, head)
    result_rows = locate(result, start, head)
    per_token += head.to(tl.int64) * tokens + start
    row, b_channels, c_channels = tl.arange(0, ROWS), tl.arange(0, PADDED_B_DIM), part * COLUMNS + tl.arange(0, COLUMNS)

    # A slot for each cut between two segments. Whole segments do not overlap, so no two documents share one.
    sums += (start // segment_size * heads * PARTS + lane) * SLOT
    state_at = b_channels[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    plain_at = PADDED_B_DIM * COLUMNS + tl.arange(0, PLAIN)
    state, plain = tl.zeros((PADDED_B_DIM, COLUMNS), tl.float32), tl.zeros((PLAIN,), tl.float32)
    if not SUMS_ONLY:
        for cut in range(segment if BACKWARDS else 0, last_segment if BACKWARDS else segment):
            state += tl.load(sums + cut * heads * PARTS * SLOT + state_at)
            plain += tl.load(sums + cut * heads * PARTS * SLOT + plain_at)

    chunks = tl.cdiv(tl.minimum(segment_size, length - segment * segment_size), ROWS)
    for step in range(chunks):
        first = segment * segment_size + (chunks - 1 - step if BACKWARDS else step) * ROWS
        inside = first + row < length
        b_tile = _widened(load(b_rows, first, length, b_channels, ROWS, B_DIM))
        c_tile = _widened(load(c_rows, first, length, c_channels, ROWS, C_DIM))
        terms = tl.zeros((ROWS,), tl.float32)
        if RESULT == "dq" or RESULT == "dk":
            terms = tl.load(per_token + first + row, mask=inside, other=0.0)
        if not SUMS_ONLY:
            a_tile = _widened(load(a_rows, first, length, b_channels, ROWS, B_DIM))
            pairs = tl.dot(a_tile, tl.trans(b_tile))
            total = tl.dot(a_tile, state.to(a_tile.dtype))
            if RESULT == "dq":
                pairs += terms[:, None]
                total += terms[:, None] * plain[None, :]
            elif RESULT == "dk":
                pairs += terms[None, :]
                total += plain[None, :]
            pairs = tl.where(row[None, :] >= row[:, None] if BACKWARDS else row[None, :] <= row[:, None], pairs, 0.0)
            total = tl.dot(pairs.to(c_tile.dtype), c_tile, total)
            if RESULT == "out":
                z = tl.where(inside, tl.sum(pairs, 1) + tl.sum(a_tile * plain[None, :], 1), 1.0)
                total *= (1 / z)[:, None]
                tl.store(per_token + first + row, z, mask=inside)  # each part writes the same
            store(result_rows, first, length, c_channels, total, C_DIM)
        state, plain = _absorb(b_tile, c_tile, terms, state, plain, RESULT)
    if SUMS_ONLY:
        sums += (segment - 1 if BACKWARDS else segment) * heads * PARTS * SLOT
        tl.store(sums + state_at, state)
        tl.store(sums + plain_at, plain)


@triton.jit(do_not_specialize=["heads", "tokens"])
def _fused_linear_normaliser(
    d_out: tl.tuple,
    out: tl.tuple,
    g: tl.tuple,
    z: tl.tensor,
    t: tl.tensor,
    heads: tl.tensor,
    tokens: tl.tensor,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head, first = tl.program_id(0) % heads, tl.program_id(0) // heads * ROWS
    channels, token = tl.arange(0, PADDED_DIM), first + tl.arange(0, ROWS)
    own = head.to(tl.int64) * tokens + token
    gradient = load(locate(d_out, 0, head), first, tokens, channels, ROWS, DIM)
    # Rounded before t is taken from it, so that g · v + t cancels where it should.
    gradient = (gradient / tl.load(z + own, mask=token < tokens, other=1.0)[:, None]).to(g[0].dtype.element_ty)
    store(locate(g, 0, head), first, tokens, channels, gradient, DIM)
    output = load(locate(out, 0, head), first, tokens, channels, ROWS, DIM)
    tl.store(t + own, -tl.sum(gradient.to(tl.float32) * output, 1), mask=token < tokens)


def tiles_for(result: Result, b_dim: int, c_dim: int, dtype: torch.dtype, device: torch.device) -> Tiles:
    """The fastest of eight shapes on an H200, with 64 and with 256 features."""
    if dtype != torch.bfloat16 or not is_roomy(device):
        tiles = Tiles(32, 32, 4, 1)
    elif b_dim > 64:
        tiles = Tiles(64, 64, 8, 2) if result == "dv" else Tiles(64, 32, 4, 2)
    elif c_dim > 64:
        tiles = Tiles(64, 128, 4, 2)
    else:
        tiles = Tiles(64, 64, 4, 2 if result == "dv" else 3, registers=168)
    return tiles._replace(columns=min(tiles.columns, padded(c_dim)))


@cache
def _programs_wanted(device: torch.device) -> int:
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 16
    return _PROGRAMS_FOR_A_PROCESSOR * int(processors)


def _run(
    result: Result, a: Tensor, b: Tensor, c: Tensor, per_token: Tensor, cu_seqlens: Tensor, max_seqlen: int
) -> Tensor:
    (tokens, heads, b_dim), c_dim = b.shape, c.shape[2]
    dtype = b.dtype if result == "dq" else a.dtype  # not g's, which may be wider
    tiles = tiles_for(result, b_dim, c_dim, dtype, a.device)
    lanes = heads * -(-c_dim // tiles.columns)
    wanted = _programs_wanted(a.device) * max_seqlen // (lanes * tokens)
    segment_size = -(-max_seqlen // (max(1, min(_MAX_SEGMENTS, wanted)) * _SEGMENT_STEP)) * _SEGMENT_STEP
    segments = -(-max_seqlen // segment_size)
    slot = padded(b_dim) * tiles.columns + max(padded(b_dim), tiles.columns)
    sums = per_token.new_empty(tokens // segment_size * lanes * slot if segments > 1 else 1)
    found = c.new_empty(c.shape, dtype=dtype)
    arguments = (*strided(a, b, c, found), per_token, sums, cu_seqlens, heads, tokens, segments, segment_size, result)
    for sums_only in (True, False) if segments > 1 else (False,):
        _fused_linear_scan[((len(cu_seqlens) - 1) * segments * lanes,)](
            *arguments, sums_only, b_dim, padded(b_dim), c_dim, **tiles.launch
        )
    return found


@torch.library.custom_op("attnbench::fused_linear", mutates_args=())
def forward(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> tuple[Tensor, Tensor]:
    """The output, and the [heads, tokens] normalisers."""
    z = q.new_empty(q.shape[1], q.shape[0], dtype=torch.float32)
    return _run("out", q, k, v, z, cu_seqlens, max_seqlen), z


@torch.library.custom_op("attnbench::fused_linear_backward", mutates_args=())
def backward(
    d_out: Tensor, out: Tensor, z: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, heads, dim = out.shape
    g = out.new_empty(out.shape, dtype=torch.float32 if out.dtype == torch.float16 else out.dtype)
    t = torch.empty_like(z)
    _fused_linear_normaliser[(-(-tokens // _ROWS_TO_SCALE) * heads,)](
        *strided(d_out, out, g), z, t, heads, tokens, dim, padded(dim), _ROWS_TO_SCALE
    )
    shared = (t, cu_seqlens, max_seqlen)
    return _run("dq", g, v, k, *shared), _run("dk", v, g, q, *shared), _run("dv", k, q, g, *shared)


connect(forward, backward, trained=3)
