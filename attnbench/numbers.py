"""Figures as people read them."""

import math


def significant(value: float, digits: int = 3) -> str:
    return f"{value:,.{decimals(value, digits)}f}"


def decimals(value: float, digits: int = 3) -> int:
    return max(0, digits - 1 - math.floor(math.log10(float(f"{value:.{digits}g}")))) if value > 0 else 0


def roughly(estimate: float) -> str:
    """A whole number with two digits that count."""
    return f"{float(f'{estimate:.2g}'):,.0f}"


def scaled(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return significant(value / size) + suffix
    return significant(value)


def size(count: float) -> str:
    if count >= 2**30:
        return f"{count / 2**30:.1f} GiB"
    return f"{count / 2**20:.0f} MiB" if count >= 10 * 2**20 else f"{significant(count / 2**20, 2)} MiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: list[str], joining: str = "and") -> str:
    return f" {joining} ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
