"""Runs jobs side by side, and gives one that may have failed for its company another try with less."""

from collections.abc import Callable, Iterator, Sequence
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


def answers(work: Sequence[Work], width: int, start: Callable[[Work, int], Launched]) -> Iterator[tuple[Work, Any]]:
    """Yield each piece of work with its child's one answer. `start` is also told how many run at once.

    A failure that the others may have caused, such as running out of memory, only counts for a piece that ran alone.
    """
    waiting = list(work)
    while waiting:
        width, again = min(width, len(waiting)), []
        running: dict[Launched, Work] = {}
        with ExitStack() as children:
            while waiting or running:
                while waiting and len(running) < width:
                    piece = waiting.pop(0)
                    running[children.enter_context(closing(start(piece, width)))] = piece
                child = first_with_news(running)
                piece, answer = running.pop(child), child.receive()
                child.close()
                if width > 1 and isinstance(answer, Failed) and answer.may_be_anothers_fault:
                    again.append(piece)
                else:
                    yield piece, answer
        waiting, width = again, max(1, width // 4)
