"""A script's steps come as they come. One that pays for a new shape would show that cost as the step's own."""

import time
from collections.abc import Callable, Generator
from typing import TypeVar

from attnbench.workloads.base import Workload

_MOST_TRIES, _MOST_SECONDS = 24, 20

Result = TypeVar("Result")


def until_usual(
    workload: Workload, measure: Callable[[], Generator[None, None, Result]]
) -> Generator[None, None, list[Result]]:
    """Measure one step after another until one is like the timed ones, or for a while. Return all the results."""
    began, results = time.monotonic(), [(yield from measure())]
    while not workload.made_usual_steps(1):
        if len(results) == _MOST_TRIES or workload.ranks.highest(time.monotonic() - began) > _MOST_SECONDS:
            break
        results.append((yield from measure()))
    return results
