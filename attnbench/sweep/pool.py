"""Runs jobs side by side."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import psutil

from attnbench.measure.jobs import Job
from attnbench.sweep.processes import Child, first_with_news
from attnbench.sweep.team import Team

_HOST_BYTES_OF_A_JOB = 3 << 30


def room_in_memory() -> int:
    """How many jobs the host's memory holds."""
    return max(1, psutil.virtual_memory().available // _HOST_BYTES_OF_A_JOB)


def capacity() -> int:
    """How many jobs the cores and the host's memory allow at once."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, room_in_memory())


def answers(jobs: Iterable[Job], start: Callable[[Job], Child | Team], width: int) -> Iterator[tuple[Any, Any]]:
    """Each job with its one answer, as they finish."""
    waiting = list(jobs)
    running: list[Child | Team] = []
    try:
        while waiting or running:
            while waiting and len(running) < width:
                running.append(start(waiting.pop(0)))
            child = first_with_news(running)
            answer = child.receive()
            child.close()
            running.remove(child)
            yield child.job, answer
    finally:
        for child in running:
            child.close()
