"""Which of the user's own lines the host spends its time at, and how often each of them runs."""

import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

from attnbench.loop import phases
from attnbench.results.record import Phase
from attnbench.source_lines import is_the_users

Region = Literal["outside the model", "model", "loader"]

WAITING = "waiting"  # in place of a line, for a loader that runs none of the user's here
_SAMPLE_EVERY = 0.001
_OF_A_DATALOADER = ("_next_data", "_get_iterator")
_NOT_THE_USERS_TIME = ("compile_wrapper", "dispatch", "_end_step")  # compiled code, attention, and attnbench's own work


class Sample(NamedTuple):
    region: Region
    line: str
    seconds: float


def seconds_by_line(samples: Iterable[Sample]) -> dict[Region, Counter[str]]:
    found = defaultdict[Region, Counter[str]](Counter)
    for region, line, seconds in samples:
        found[region][line] += seconds  # type: ignore[assignment]
    return found


@contextmanager
def sampling(phase: Phase = "forward") -> Iterator[list[Sample]]:
    """Meanwhile, sample this thread ahead of each backward pass. A library's time counts for the line that calls it."""
    samples: list[Sample] = []
    thread, is_over, begun = threading.get_ident(), threading.Event(), [phase]

    def sample() -> None:
        before = time.perf_counter()
        # Each sample counts for the time since the last, which is longer where that thread holds Python's lock.
        while not is_over.wait(_SAMPLE_EVERY):
            now = time.perf_counter()
            line, is_in_a_module = _line_of(sys._current_frames()[thread])
            if line and begun[-1] == "data":
                samples.append(Sample("loader", line, now - before))
            elif line and begun[-1] == "forward":
                samples.append(Sample("model" if is_in_a_module else "outside the model", line, now - before))
            before = now

    (sampler := threading.Thread(target=sample, daemon=True)).start()
    try:
        with phases.listening(begun.append):
            yield samples
    finally:
        is_over.set()
        sampler.join()


@contextmanager
def runs_by_line() -> Iterator[Counter[str]]:
    """Meanwhile, count how often each line runs, in the functions that this thread calls."""
    runs: Counter[tuple[str, int]] = Counter()
    named: Counter[str] = Counter()

    def count(frame: FrameType, event: str, _: Any) -> Any:
        runs[frame.f_code.co_filename, frame.f_lineno] += event == "line"
        return count

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: count if is_the_users(frame.f_code.co_filename) else None)
    try:
        yield named
    finally:
        sys.settrace(before)
        named.update({f"{Path(file).name}:{line}": times for (file, line), times in runs.items()})


def _line_of(frame: FrameType | None) -> tuple[str | None, bool]:
    """Give the innermost line of the user's, and whether a module is running."""
    line, is_in_a_module = None, False
    while frame:
        if frame.f_code.co_name == "load_samples_here":
            return line, False
        if frame.f_code.co_name in _NOT_THE_USERS_TIME:
            return None, False
        if frame.f_code.co_name in _OF_A_DATALOADER:  # the lines further out only ask it for a batch
            return line or WAITING, False
        is_in_a_module |= frame.f_code.co_name == "_call_impl"
        if not line and is_the_users(file := frame.f_code.co_filename):
            line = f"{Path(file).name}:{frame.f_lineno}"
        frame = frame.f_back
    return line, is_in_a_module
