"""Cross-entropy and its gradient in Triton, in two passes over a row of logits. The second finds it in the cache."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _WARPS = 8192, 32  # the fastest on an H200, for GPT-2's vocabulary
_LOG2_E = tl.constexpr(1.4426950408889634)
_RUN = tl.constexpr(8)  # logits in one load of a thread


@triton.jit
def _accumulate(x: tl.tensor, highest: tl.tensor, total: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each run keeps its own maximum and sum, so threads need not talk until the row ends."""
    new_highest = tl.maximum(highest, tl.max(x, 1) * _LOG2_E)
    return new_highest, total * tl.exp2(highest - new_highest) + tl.sum(tl.exp2(x * _LOG2_E - new_highest[:, None]), 1)


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    IGNORE: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    WHOLE: tl.constexpr = SIZE // BLOCK * BLOCK
    row = tl.program_id(0)
    logits += row.to(tl.int64) * COLUMNS
    label = tl.load(labels + row)
    is_token = (label >= 0) & (label < SIZE)
    # Any other label but IGNORE gives NaN, where torch would raise.
    target = tl.load(logits + label, mask=is_token, other=float("nan")).to(tl.float32) * _LOG2_E
    column = tl.arange(0, BLOCK // _RUN)[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
    highest, total = tl.full((BLOCK // _RUN,), -1e30, tl.float32), tl.zeros((BLOCK // _RUN,), tl.float32)
    for start in tl.range(0, WHOLE, BLOCK, loop_unroll_factor=2):
        x = tl.load(logits + start + column, eviction_policy="evict_last").to(tl.float32)
        highest, total = _accumulate(x, highest, total)
    for start in tl.static_range(WHOLE, COLUMNS, BLOCK):
        x = tl.load(logits + start + column, mask=start + column < COLUMNS).to(tl.float32)
        highest, total = _accumulate(tl.where(start + column < SIZE, x, float("-inf")), highest, total)
    top = tl.max(highest)
    log_total = top + tl.log2(tl.sum(total * tl.exp2(highest - top)))
    tl.store(losses + row, tl.where(label == IGNORE, 0.0, (log_total - target) / _LOG2_E))
    if BACKWARD:
        log_total = tl.where(label == IGNORE, float("inf"), log_total)
        tl.debug_barrier()  # the target has been read
        for start in tl.range(0, WHOLE, BLOCK, loop_unroll_factor=2):
            x = tl.load(logits + start + column, eviction_policy="evict_first").to(tl.float32)
            tl.store(logits + start + column, tl.exp2(x * _LOG2_E - log_total), eviction_policy="evict_first")
        for start in tl.static_range(WHOLE, COLUMNS, BLOCK):
            x = tl.load(logits + start + column, mask=start + column < COLUMNS).to(tl.float32)
            probability = tl.where(start + column < SIZE, tl.exp2(x * _LOG2_E - log_total), 0.0)
            tl.store(logits + start + column, probability, mask=start + column < COLUMNS)
        tl.debug_barrier()  # and its probability written
        tl.store(logits + label, tl.exp2(target - log_total) - 1, mask=is_token)


def losses_and_gradients(
    logits: Tensor, labels: Tensor, losses: Tensor, size: int, ignore: int, backward: bool
) -> None:
    """Fills `losses`, and with `backward` overwrites the contiguous logits with their gradient."""
    rows, columns = logits.shape
    block = min(_BLOCK, triton.next_power_of_2(columns))
    warps = max(1, min(_WARPS, block // 256))
    _cross_entropy[(rows,)](logits, labels, losses, size, columns, ignore, backward, block, num_warps=warps)
