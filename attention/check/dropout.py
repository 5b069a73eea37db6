"""Dropout, checked as a function of the weights that it kept.

v is zero but for a few keys, each of which has channels of its own. The output then shows which of those keys' weights
were kept, and what happened to the others has no effect. So one call gives the oracle all that it needs to compute
the same output and gradients, whatever the length and wherever the backend draws its numbers.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from attnbench.attention.check.case import OUTPUT, Case, Inputs, WrongError, circumstances
from attnbench.attention.check.oracle import Kept
from attnbench.attention.check.tolerance import SHARPNESS, compare_rows, epsilon

# FlashAttention draws one byte a weight, which rounds the rate.
_RATE_STEP = 1 / 256
_MARK = 64.0  # so that a weight of one in a million does not vanish in fp16
_DEVIATIONS = 6


def check_dropout(case: Case, *, sharp: bool = True) -> float:
    """Return the largest error as a share of its tolerance, or raise WrongError."""
    with circumstances("with dropout"):
        shares = [_check_one_call(case, sharpness) for sharpness in ((1, SHARPNESS) if sharp else (1,))]
    return max(shares)


def replays_its_dropout(case: Case) -> bool:
    """Whether torch's random state decides what is dropped. Checkpointing counts on that when it repeats a call."""
    inputs, _ = _marked_inputs(case, 1)
    device, dropped = case.problem.device, []
    for _ in range(2):
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            dropped.append(case.candidate(inputs)[OUTPUT] == 0)
    return torch.equal(*dropped)


def _marked_inputs(case: Case, sharpness: float) -> tuple[Inputs, Tensor]:
    """Key `keys[n]` has channel n, and channel `len(keys) + n` too if there is room."""
    inputs, width, channels = case.random_inputs(sharpness), case.lengths.keys, case.problem.v_dim
    count = min(width, max(1, channels // 2))
    # Neighbours come in pairs, so that a draw which they share shows. The first and last real keys are among them.
    real = case.real_keys.any(0).nonzero()[:, 0]
    drawn = real[torch.randperm(len(real), generator=case.generator, device=real.device)[:count]].tolist()
    wanted = [
        key + step for key in (0, int(real[-1]) - 1 if len(real) else 0, *drawn, *range(count)) for step in (0, 1)
    ]
    chosen = list(dict.fromkeys(key for key in wanted if 0 <= key < width))[:count]
    keys, v = torch.tensor(chosen, device=real.device), torch.zeros_like(inputs.v)
    for channel in range(min(channels, 2 * count)):
        v[:, chosen[channel % count], :, channel] = _MARK
    return replace(inputs, v=v), keys


def _check_one_call(case: Case, sharpness: float) -> float:
    rate, (inputs, keys) = case.problem.pattern.dropout, _marked_inputs(case, sharpness)
    results = case.candidate(inputs, between=case.random_inputs() if case.interleaves else None)
    kept = results[OUTPUT][..., : len(keys)] != 0
    if sharpness == 1:  # sharp scores leave weights that are too small to tell from dropped ones
        whole = torch.cat([case.oracle(inputs, rows)[OUTPUT][..., : len(keys)] for rows in case.parts])
        if (kept & (whole == 0)).any():
            raise WrongError(f"{OUTPUT} shows keys that the mask hides")
        seen = whole > max(1e-20, 100 * torch.finfo(case.problem.dtype).smallest_normal)
        _check_rate(results[OUTPUT][..., : len(keys)], whole, seen, case)
        _check_independence(kept, case.candidate(inputs)[OUTPUT][..., : len(keys)] != 0, seen, rate)
    gains = Kept(keys, kept.transpose(1, 2).float() / (1 - rate))
    parts = case.parts if sharpness == 1 else case.sample
    return compare_rows(case, inputs, results, parts, kept=gains, largest_score=4 * sharpness)


def _check_rate(output: Tensor, whole: Tensor, seen: Tensor, case: Case) -> None:
    rate, gains = case.problem.pattern.dropout, output[seen] / whole[seen]
    if not len(gains):
        return
    dropped, scatter = float((gains == 0).double().mean()), math.sqrt(rate * (1 - rate) / len(gains))
    # One more than the normal range allows, since a few draws are far from normal.
    allowed = _DEVIATIONS * scatter + _RATE_STEP + 1 / len(gains)
    if abs(dropped - rate) > allowed or (dropped == 0 and rate > _DEVIATIONS * scatter):
        raise WrongError(f"{OUTPUT} shows {dropped:.1%} of the weights dropped, but dropout is {rate:.1%}")
    if (
        (gains != 0).any()
        and abs(float(gains[gains != 0].median()) - 1) < rate / 4
        and rate > 8 * epsilon(output.dtype)
    ):
        raise WrongError(f"{OUTPUT} does not scale the weights that are kept by 1 / (1 - {rate:g})")


def _check_independence(kept: Tensor, kept_again: Tensor, seen: Tensor, rate: float) -> None:
    """Each is [rows, queries, heads, keys]. Two weights must share the rarer outcome no more often than by chance."""
    rare, rare_again = (x if rate > 0.5 else ~x for x in (kept, kept_again))
    pairs = [("two calls", rare, rare_again, seen)]
    for axis, name in enumerate(("rows", "queries", "heads", "keys")):
        size = seen.shape[axis]
        # Powers of two, since a kernel that reuses its numbers does so from tile to tile.
        for lag in (1 << power for power in range(min(9, (size - 1).bit_length()))):
            first, second, here, there = (x.narrow(axis, at, size - lag) for x in (rare, seen) for at in (0, lag))
            pairs.append(
                (f"neighbouring {name}" if lag == 1 else f"{name} that lie {lag} apart", first, second, here & there)
            )
    counts = torch.stack([torch.stack([(a & b & both).sum(), both.sum()]) for _, a, b, both in pairs]).tolist()
    chance = min(rate, 1 - rate) + _RATE_STEP
    for (name, *_), (shared, total) in zip(pairs, counts, strict=True):
        expected = total * chance**2
        if shared > 1.1 * expected + (_DEVIATIONS + 2) * (math.sqrt(expected) + 1):
            raise WrongError(f"{OUTPUT} shows the same weights dropped in {name}")
