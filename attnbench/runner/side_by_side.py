"""Runs jobs side by side, and gives one that may have failed for its company another try with less."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from attnbench import host
from attnbench.processes.child import Launched, first_with_news
from attnbench.processes.messages import Failed
from attnbench.results.record import Device

Work = TypeVar("Work")

HOST_BYTES_OF_A_JOB = 3 << 30


def capacity(device: Device) -> int:
    """How many jobs the cores, the host's memory and the card allow at once."""
    return 1 if device.exclusive else min(host.cores(), max(1, host.available_bytes() // HOST_BYTES_OF_A_JOB))


def with_retries(
    work: Sequence[Work], width: int, attempt: Callable[[Sequence[Work], int], Iterable[tuple[Work, Any]]]
) -> Iterator[tuple[Work, Any]]:
    """Yield each piece of work with its answer. `attempt` does so too, with at most `width` pieces at once.

    A failure that the others may have caused, such as running out of memory, only counts for a piece that ran alone.
    """
    while work:
        width, again = min(width, len(work)), []
        for piece, answer in attempt(work, width):
            if width > 1 and isinstance(answer, Failed) and answer.may_be_anothers_fault:
                again.append(piece)
            else:
                yield piece, answer
        work, width = again, max(1, width // 4)


def answers(work: Sequence[Work], width: int, start: Callable[[Work, int], Launched]) -> Iterator[tuple[Work, Any]]:
    """Yield each piece of work with its child's one answer. `start` is also told how many run at once."""

    def attempt(pieces: Sequence[Work], at_once: int) -> Iterator[tuple[Work, Any]]:
        waiting, running = list(pieces), dict[Launched, Work]()
        with ExitStack() as children:
            while waiting or running:
                while waiting and len(running) < at_once:
                    piece = waiting.pop(0)
                    running[children.enter_context(closing(start(piece, at_once)))] = piece
                child = first_with_news(running)
                answer = child.receive()
                child.close()
                yield running.pop(child), answer

    return with_retries(work, width, attempt)
