"""Tells a profile which part of a step begins, and the timer what is no part of a step."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from attnbench.attention.backend import Stopwatch
from attnbench.results.record import Phase

_listeners: list[Callable[[Phase], None]] = []
UNTIMED = Stopwatch()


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


@contextmanager
def untimed() -> Iterator[None]:
    """Stop the timer's clock. The device finishes its work first, so that none of it is hidden."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    with UNTIMED.running():
        yield


def timed_seconds() -> float:
    """The host's clock, less the time for which it was stopped."""
    return time.perf_counter() - UNTIMED.seconds
