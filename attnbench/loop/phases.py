"""Tells a profile which part of a step begins, and the timer what is no part of a step."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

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


class _Untimed:
    seconds = 0.0


@contextmanager
def untimed() -> Iterator[None]:
    """Stop the timer's clock. The device finishes its work first, so that none of it is hidden."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    try:
        yield
    finally:
        _Untimed.seconds += time.perf_counter() - start


def untimed_seconds() -> float:
    return _Untimed.seconds


def timed_seconds() -> float:
    """The host's clock, less the time for which it was stopped."""
    return time.perf_counter() - _Untimed.seconds
