"""Intervals and verdicts. Pure functions of one sample a trial, taken on the logarithm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

TIE = 0.02
ALPHA = 0.05
_SHARE_OF_THE_FIRST_LOOK = 0.2


@dataclass(frozen=True)
class Estimate:
    ratio: float
    ci: tuple[float, float] | None
    verdict: Literal["faster", "slower", "tied", "undecided"] | None


def looks(max_trials: int) -> dict[int, float]:
    """List after how many trials a verdict may be drawn, and the α spent there. More looks would find more."""
    first = max(3, math.ceil(0.6 * max_trials))
    if first >= max_trials:
        return {max_trials: ALPHA} if max_trials > 1 else {}
    return {first: ALPHA * _SHARE_OF_THE_FIRST_LOOK, max_trials: ALPHA * (1 - _SHARE_OF_THE_FIRST_LOOK)}


def next_look(max_trials: int, done: int) -> int:
    """The trials that a cell with `done` of them will have when it is next judged."""
    return min((count for count in looks(max_trials) if count > done), default=done + 1)


def t_quantile(alpha: float, freedom: float) -> float:
    from scipy.special import stdtrit  # slow to import, and a bad config should fail at once

    return float(stdtrit(freedom, 1 - alpha / 2))


def _mean_and_its_variance(samples: Sequence[float]) -> tuple[float, float]:
    logs = [math.log(sample) for sample in samples]
    mean = fmean(logs)
    return mean, sum((x - mean) ** 2 for x in logs) / max(1, len(logs) - 1) / len(logs)


def mean_interval(samples: Sequence[float], alpha: float = ALPHA) -> tuple[float, tuple[float, float] | None]:
    """The geometric mean and its interval."""
    mean, variance = _mean_and_its_variance(samples)
    if len(samples) < 2:
        return math.exp(mean), None
    return math.exp(mean), _around(mean, t_quantile(alpha, len(samples) - 1) * math.sqrt(variance))


def welch(ours: Sequence[float], theirs: Sequence[float], alpha: float, widen: float = 0.0) -> Estimate:
    """The ratio ours / theirs. `widen` is added to the interval's half-width in quadrature."""
    (our_mean, our_variance), (their_mean, their_variance) = map(_mean_and_its_variance, (ours, theirs))
    difference = our_mean - their_mean
    if min(len(ours), len(theirs)) < 2:
        return Estimate(math.exp(difference), None, None)
    variance = our_variance + their_variance
    spread = our_variance**2 / (len(ours) - 1) + their_variance**2 / (len(theirs) - 1)
    half = math.hypot(t_quantile(alpha, variance**2 / spread) * math.sqrt(variance) if spread else 0.0, widen)
    ratio, interval, band = math.exp(difference), _around(difference, half), math.log1p(TIE)
    if abs(difference) + half <= band:
        return Estimate(ratio, interval, "tied")
    if abs(difference) > max(half, band):
        return Estimate(ratio, interval, "faster" if difference > 0 else "slower")
    return Estimate(ratio, interval, "undecided")


def _around(centre: float, half: float) -> tuple[float, float]:
    half = min(half, 50.0)  # two scattered trials can give more than a float holds
    return math.exp(centre - half), math.exp(centre + half)


def judge(ours: Sequence[float], theirs: Sequence[float], max_trials: int, comparisons: int) -> Estimate:
    """The verdict of the first look that reached one. Later trials, taken for other cells' sake, cannot undo it."""
    available = min(len(ours), len(theirs))
    latest = None
    for count, alpha in looks(max_trials).items():
        if count <= available:
            latest = welch(ours[:count], theirs[:count], alpha / comparisons)
            if latest.verdict != "undecided":
                break
    ratio = welch(ours, theirs, ALPHA).ratio
    if latest is None:
        return Estimate(ratio, None, None if max_trials == 1 else "undecided")
    # The ratio is of all trials, as the speeds beside it are.
    assert latest.ci
    return Estimate(ratio, (min(ratio, latest.ci[0]), max(ratio, latest.ci[1])), latest.verdict)
