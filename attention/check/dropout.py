"""Dropout, checked as a function of the weights that it kept.

v is zero but for a few keys, each of which has channels of its own. The output then shows which of those keys' weights
were kept, and what happened to the others has no effect. So one call gives the oracle all that it needs to compute
the same output and gradients, whatever the length and wherever the backend draws its numbers.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from attnbench.attention.check.case import OUTPUT, Case, Inputs, WrongError, circumstances
from attnbench.attention.check.oracle import Kept
from attnbench.attention.check.tolerance import SHARPNESS, compare_rows, epsilon

# FlashAttention draws one byte a weight, which rounds the rate.
_RATE_STEP = 1 / 256
_MARK = 64.0  # so that a weight of one in a million does not vanish in fp16
_DEVIATIONS = 6
# cuDNN gives one draw to four queries of a matmul's tile. Each query still gets the distribution that it should.
_NEAR = 16
_QUERIES_OF_A_DRAW = 4


class _Dependence(NamedTuple):
    where: str
    is_near: bool  # between nearby queries
    is_copy: bool  # the outcomes are the same throughout


def check_dropout(case: Case, *, sharp: bool = True) -> float:
    """Return the largest error as a share of its tolerance, or raise WrongError."""
    with circumstances("with dropout"):
        shares = [_check_one_call(case, sharpness) for sharpness in ((1, SHARPNESS) if sharp else (1,))]
    return max(shares)


def shared_draws(case: Case) -> str | None:
    """Say so if nearby queries share their draws. The backend has passed the check, so no others do."""
    inputs, keys = _marked_inputs(case, 1)
    kept, kept_again = (case.candidate(inputs)[OUTPUT][..., : len(keys)] != 0 for _ in range(2))
    _, seen = _undropped(case, inputs, len(keys))
    near = [x.where for x in _dependences(kept, kept_again, seen, case.problem.pattern.dropout) if x.is_near]
    return f"its dropout drops the same weights in {near[0]}" if near else None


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
        whole, seen = _undropped(case, inputs, len(keys))
        if (kept & (whole == 0)).any():
            raise WrongError(f"{OUTPUT} shows keys that the mask hides")
        found = _dependences(kept, case.candidate(inputs)[OUTPUT][..., : len(keys)] != 0, seen, rate)
        faults, near = [x for x in found if not x.is_near], any(x.is_near for x in found)
        # Copies leave few draws, whose rate can look wrong. A wrong rate, in turn, looks like any other dependence.
        if not (copies := [x for x in faults if x.is_copy]):
            _check_rate(results[OUTPUT][..., : len(keys)], whole, seen, rate, _QUERIES_OF_A_DRAW if near else 1)
        if faults:
            raise WrongError(f"{OUTPUT} shows the same weights dropped in {(copies or faults)[0].where}")
    gains = Kept(keys, kept.transpose(1, 2).float() / (1 - rate))
    parts = case.parts if sharpness == 1 else case.sample
    return compare_rows(case, inputs, results, parts, kept=gains, largest_score=4 * sharpness)


def _undropped(case: Case, inputs: Inputs, marked: int) -> tuple[Tensor, Tensor]:
    """The marked keys' channels of the output without dropout, and which are large enough to show."""
    whole = torch.cat([case.oracle(inputs, rows)[OUTPUT][..., :marked] for rows in case.parts])
    return whole, whole > max(1e-20, 100 * torch.finfo(case.problem.dtype).smallest_normal)


def _check_rate(output: Tensor, whole: Tensor, seen: Tensor, rate: float, weights_of_a_draw: int) -> None:
    gains = output[seen] / whole[seen]
    if not len(gains):
        return
    draws = len(gains) / weights_of_a_draw
    dropped, scatter = float((gains == 0).double().mean()), math.sqrt(rate * (1 - rate) / draws)
    # One more than the normal range allows, since a few draws are far from normal.
    allowed = _DEVIATIONS * scatter + _RATE_STEP + 1 / draws
    if abs(dropped - rate) > allowed or (dropped == 0 and rate > _DEVIATIONS * scatter):
        raise WrongError(f"{OUTPUT} shows {dropped:.1%} of the weights dropped, but dropout is {rate:.1%}")
    of_the_kept = gains[gains != 0]
    if len(of_the_kept) and abs(float(of_the_kept.median()) - 1) < rate / 4 and rate > 8 * epsilon(output.dtype):
        raise WrongError(f"{OUTPUT} does not scale the weights that are kept by 1 / (1 - {rate:g})")


def _dependences(kept: Tensor, kept_again: Tensor, seen: Tensor, rate: float) -> list[_Dependence]:
    """Where two weights share the rarer outcome more often than by chance.

    Each tensor is [rows, queries, heads, keys].
    """
    rare, rare_again = (x if rate > 0.5 else ~x for x in (kept, kept_again))
    pairs = [("two calls", False, rare, rare_again, seen)]
    for axis, name in enumerate(("rows", "queries", "heads", "keys")):
        size = seen.shape[axis]
        # Powers of two, since a kernel that reuses its numbers does so from tile to tile.
        for lag in (1 << power for power in range(min(9, (size - 1).bit_length()))):
            first, second, here, there = (x.narrow(axis, at, size - lag) for x in (rare, seen) for at in (0, lag))
            where = f"neighbouring {name}" if lag == 1 else f"{name} that lie {lag} apart"
            pairs.append((where, name == "queries" and lag < _NEAR, first, second, here & there))
    sums = [torch.stack([x.sum() for x in (a & b & both, (a != b) & both, both)]) for *_, a, b, both in pairs]
    chance = min(rate, 1 - rate) + _RATE_STEP
    found = []
    for (where, is_near, *_), (shared, unlike, total) in zip(pairs, torch.stack(sums).tolist(), strict=True):
        expected = total * chance**2
        if shared > 1.1 * expected + (_DEVIATIONS + 2) * (math.sqrt(expected) + 1):
            found.append(_Dependence(where, is_near, is_copy=not unlike))
    return found
