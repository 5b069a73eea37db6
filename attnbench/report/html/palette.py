"""One colour and one shape for each backend, so that neither has to be told apart alone."""

from collections.abc import Iterable
from dataclasses import dataclass

# Okabe and Ito's colours without their yellow, then some of Paul Tol's muted ones.
_COLOURS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#444444"),
    *("#332288", "#999933", "#882255", "#44aa99"),
)
_SHAPES = {"o": "●", "s": "■", "^": "▲", "D": "◆", "v": "▼", "P": "✚", ">": "▶", "*": "★", "<": "◀"}


@dataclass(frozen=True)
class Look:
    colour: str
    marker: str  # matplotlib's
    symbol: str


def looks(backends: Iterable[str]) -> dict[str, Look]:
    shapes = list(_SHAPES.items())
    return {
        name: Look(_COLOURS[number % len(_COLOURS)], *shapes[number % len(shapes)])
        for number, name in enumerate(dict.fromkeys(backends))
    }
