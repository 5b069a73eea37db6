"""Dropout is random, so it is checked by its statistics."""

import math

import torch

from attnbench.attention.check.case import DV, OUTPUT, Case, WrongError
from attnbench.attention.check.mask_probe import probe_inputs
from attnbench.attention.check.tolerance import epsilon

# FlashAttention draws one byte a weight, which rounds the rate.
_RATE_STEP = 1 / 256


def check_dropout(case: Case, steady: Case) -> None:
    """`steady` is the same problem without dropout."""
    rate = case.problem.pattern.dropout
    slack = 4 * epsilon(case.problem.dtype)
    inputs = probe_inputs(case)
    whole = torch.cat([steady.oracle(inputs, rows)[OUTPUT] for rows in steady.parts])
    seen = whole != 0
    # Each entry is one attention weight: dropped, or scaled up.
    gains, again = (case.candidate(inputs)[OUTPUT] for _ in range(2))
    if (gains[~seen] != 0).any():
        raise WrongError(f"with dropout, {OUTPUT} shows keys that the mask hides")
    gains, again = gains[seen] / whole[seen], again[seen]
    dropped = float((gains == 0).double().mean())
    # Channels that mark the same token repeat one draw.
    repeats = float((inputs.v != 0).sum(-1).square().sum() / (inputs.v != 0).sum())
    scatter = math.sqrt(rate * (1 - rate) * repeats / len(gains))
    if abs(dropped - rate) > 6 * scatter + _RATE_STEP or (dropped == 0 and rate > 6 * scatter):
        raise WrongError(f"{OUTPUT} shows {dropped:.1%} of the weights dropped, but dropout is {rate:.1%}")
    gain = float(gains[gains != 0].mean())
    if abs(gain * (1 - rate) - 1) > slack + _RATE_STEP / (1 - rate):
        raise WrongError(f"{OUTPUT} scales the weights that dropout keeps by {gain:.3f}, not {1 / (1 - rate):.3f}")
    if rate > 6 * scatter and ((gains == 0) == (again == 0)).all():
        raise WrongError(f"{OUTPUT} shows the same weights dropped in two calls")
    if case.problem.backward:
        _check_same_draw_backward(case, slack)


def _check_same_draw_backward(case: Case, slack: float) -> None:
    # The output is linear in v, so <output, its gradient> = <v, dv> in each channel if both passes drop the same.
    inputs = case.random_inputs()
    results = case.candidate(inputs)
    forward = (results[OUTPUT].double() * inputs.output_gradient).sum(1)
    backward = (results[DV].double() * inputs.v).sum(1)
    forward = forward.unflatten(1, (backward.shape[1], -1)).sum(2)
    if (forward - backward).norm() > slack * forward.norm():
        raise WrongError(f"{DV} comes from other dropped weights than {OUTPUT}")
