"""Follows a call's numbers: its scale, dropout and cap. They can differ by layer, or change in every step.

Plans and checks are therefore counted by a signature `without_numbers`. Otherwise a schedule would add a plan and a
check in each step.
"""

from collections import deque
from functools import lru_cache

from attnbench.attention.intercept.kept_plans import Signature

_FEW = 4  # values that are taken to be constants
_RECENT = 256  # more than a model has layers


@lru_cache(maxsize=64)
def without_numbers(signature: Signature) -> Signature:
    return signature._replace(pattern=signature.pattern.without_numbers())


class Numbers:
    """The values that calls have had which are otherwise alike."""

    def __init__(self) -> None:
        self._count = 0
        self._recent: deque[tuple[float | None, ...]] = deque(maxlen=_RECENT)

    def will_come_again(self, signature: Signature) -> bool:
        """A layer's value comes back after those of other layers. A schedule's does not."""
        numbers = _numbers_of(signature)
        return self._count < _FEW or (numbers in self._recent and numbers != self._recent[-1])

    def add(self, signature: Signature) -> bool:
        """Return whether this value is to be checked: the 2nd to the 4th new one, the 8th, the 16th and so on."""
        numbers = _numbers_of(signature)
        is_new = numbers not in self._recent
        if not is_new:
            self._recent.remove(numbers)
        self._recent.append(numbers)
        self._count += is_new
        return is_new and self._count > 1 and (self._count <= _FEW or self._count.bit_count() == 1)


def _numbers_of(signature: Signature) -> tuple[float | None, ...]:
    return signature.pattern.scale, signature.pattern.dropout, signature.pattern.softcap
