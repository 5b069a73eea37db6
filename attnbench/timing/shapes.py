"""What a sample of batches says about the shapes of the whole training."""

from collections import Counter
from collections.abc import Hashable, Sequence

_HARDLY_ANY = 0.05


def hardly_any_repeat(shapes: Sequence[Hashable]) -> bool:
    """If so, what a new shape costs is part of the long run. It takes about a hundred batches to tell."""
    return len(set(shapes)) > (1 - _HARDLY_ANY) * len(shapes)


def shapes_in_all(shapes: Sequence[Hashable]) -> int:
    """Estimate their number from how many came only once or twice, as Chao does for species.

    Where a few shapes make most batches and the others are rare, there can be several times as many.
    """
    times = Counter(Counter(shapes).values())
    return round(times.total() + times[1] * (times[1] - 1) / (2 * (times[2] + 1)))
