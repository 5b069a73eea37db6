"""Tells a profile which part of a step begins. Otherwise it does nothing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from attnbench.results.record import Phase

_listeners: list[Callable[[Phase], None]] = []


def begin(phase: Phase) -> None:
    for listener in _listeners:
        listener(phase)


@contextmanager
def listening(listener: Callable[[Phase], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
