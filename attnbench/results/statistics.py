"""Intervals and verdicts. Pure functions of one sample a trial, taken on the logarithm."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, median
from typing import Literal, NamedTuple

TIE = 0.02
ALPHA = 0.05
_SHARE_OF_THE_FIRST_LOOK = 0.2
_UNLIKE = 0.05  # a scatter that is less likely than this, beside the others', is a cell's own


@dataclass(frozen=True)
class Estimate:
    ratio: float
    ci: tuple[float, float] | None
    verdict: Literal["faster", "slower", "tied", "undecided"] | None


def looks(max_trials: int) -> dict[int, float]:
    """Map each trial count at which we test to its share of α. Testing more often would add false positives."""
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
    return _estimate(difference, half)


def _estimate(difference: float, half: float) -> Estimate:
    ratio, interval, band = math.exp(difference), _around(difference, half), math.log1p(TIE)
    if abs(difference) + half <= band:
        return Estimate(ratio, interval, "tied")
    if abs(difference) > max(half, band):
        return Estimate(ratio, interval, "faster" if difference > 0 else "slower")
    return Estimate(ratio, interval, "undecided")


def _around(centre: float, half: float) -> tuple[float, float]:
    half = min(half, 50.0)  # two scattered trials can give more than a float holds
    return math.exp(centre - half), math.exp(centre + half)


def judge_by_welch(ours: Sequence[float], theirs: Sequence[float], max_trials: int, comparisons: int) -> Estimate:
    """The method of results that name no other: the verdict of the first look that reached one."""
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


class Scatter(NamedTuple):
    variance: float
    freedom: int

    def exceeds(self, other: "Scatter", level: float) -> bool:
        """An F test."""
        from scipy.special import fdtrc

        if not (self.freedom and other.freedom):
            return False
        return bool(fdtrc(self.freedom, other.freedom, self.variance / max(other.variance, 1e-18)) < level)


class SharedRounds:
    """Cells that were timed in the same rounds. A log speed is the cell's level, the round's effect, and scatter.

    Cells that scatter alike lend each other their variance. Any other pair has only its own differences to go by.
    """

    def __init__(self, speeds: Mapping[str, Sequence[float]], max_trials: int) -> None:
        self.logs = {cell: [math.log(speed) for speed in own] for cell, own in speeds.items()}
        self.max_trials = max_trials
        self._pools: dict[int, tuple[Scatter, set[str]]] = {}
        self._effects = [0.0]
        for number in range(1, max(map(len, self.logs.values()))):
            moves = [own[number] - fmean(own[:number]) for own in self.logs.values() if len(own) > number]
            self._effects.append(fmean(self._effects) + median(moves))

    def level(self, cell: str) -> float:
        """Its mean log speed, less the effects of the rounds that it had."""
        return fmean(self.logs[cell]) - fmean(self._effects[: len(self.logs[cell])])

    def judge(self, ours: str, theirs: str, comparisons: int) -> Estimate:
        """The ratio, its interval and the verdict all come from the rounds that both cells had."""
        differences = [a - b for a, b in zip(self.logs[ours], self.logs[theirs], strict=False)]
        rounds, difference = len(differences), fmean(differences)
        reached = [alpha for count, alpha in looks(self.max_trials).items() if count <= rounds]
        if not reached:
            return Estimate(math.exp(difference), None, None if self.max_trials == 1 else "undecided")
        pool, alike = self._pool(rounds)
        # statistics.variance works in fractions, which would be half the time of a verdict.
        own = Scatter(sum((x - difference) ** 2 for x in differences) / (rounds - 1), rounds - 1)
        lent = Scatter(2 * pool.variance, pool.freedom)
        used = own
        # A pair that is far steadier than the rest need not carry their scatter either.
        if {ours, theirs} <= alike and not lent.exceeds(own, _UNLIKE / 5):
            used = Scatter(max(own.variance, lent.variance), lent.freedom)
        half = t_quantile(reached[-1] / comparisons, used.freedom) * math.sqrt(used.variance / rounds)
        return _estimate(difference, half)

    def _pool(self, rounds: int) -> tuple[Scatter, set[str]]:
        """The scatter that cells share in their first rounds, and the cells that may use it."""
        if rounds not in self._pools:
            members = {cell: _moves(own[:rounds]) for cell, own in self.logs.items()}
            while True:
                splits = _each_against_the_rest(members)
                worst = max(splits, key=lambda cell: splits[cell][0].variance)
                # Stricter than below, since dropping the widest of equal cells would shrink the pool.
                if not Scatter.exceeds(*splits[worst], _UNLIKE / len(members)):
                    break
                del members[worst]
            alike = {cell for cell, (own, rest) in splits.items() if not own.exceeds(rest, _UNLIKE)}
            own, rest = splits[worst]
            freedom = own.freedom + rest.freedom
            variance = (own.variance * own.freedom + rest.variance * rest.freedom) / max(1, freedom)
            self._pools[rounds] = Scatter(variance, freedom), alike
        return self._pools[rounds]


def _moves(logs: Sequence[float]) -> list[float]:
    """Helmert's contrasts: each round against those before it. They are independent, and free of the cell's level."""
    return [(logs[n] - fmean(logs[:n])) * math.sqrt(n / (n + 1)) for n in range(1, len(logs))]


def _each_against_the_rest(moves: Mapping[str, Sequence[float]]) -> dict[str, tuple[Scatter, Scatter]]:
    """Split the scatter about the rounds' effects into each cell's own, and that of the others among themselves."""
    rounds = [[own[n] for own in moves.values() if len(own) > n] for n in range(max(map(len, moves.values())))]
    means = [fmean(each) for each in rounds]
    squares = sum((x - mean) ** 2 for each, mean in zip(rounds, means, strict=True) for x in each)
    freedom, splits = sum(len(each) - 1 for each in rounds), {}
    for cell, own in moves.items():
        shared = [(x, mean, len(each)) for x, mean, each in zip(own, means, rounds, strict=False) if len(each) > 1]
        ours, left = sum((x - mean) ** 2 * count / (count - 1) for x, mean, count in shared), freedom - len(shared)
        rest = Scatter(max(0.0, squares - ours) / max(1, left), left)
        splits[cell] = Scatter(ours / max(1, len(shared)), len(shared)), rest
    return splits
