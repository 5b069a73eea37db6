"""Ctrl-C, a scheduler's SIGTERM and a closed terminal's SIGHUP all end a command as a KeyboardInterrupt."""

import os
import signal
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

_STDOUT, _STDERR = 1, 2


def _hang_up(number: int, frame: FrameType | None) -> None:
    # The shell and the kernel each send one, and a second interrupt would give up the checkpoint.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with Path(os.devnull).open("wb") as nowhere:
        for output in (_STDOUT, _STDERR):
            if not stat.S_ISREG(os.fstat(output).st_mode):  # the terminal is gone, and so is a pipe's reader
                os.dup2(nowhere.fileno(), output)
    raise KeyboardInterrupt


@contextmanager
def terminating_as_interrupt() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C."""
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if before[signal.SIGHUP] is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, _hang_up)
    try:
        yield
    except Exception as error:
        # pydantic turns an interrupt that arrives in one of our serializers into an error of its own.
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Let the block finish before an interrupt is raised, for work that the command needs whole in order to stop."""
    arrived: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    is_interrupted_here = threading.current_thread() is threading.main_thread()
    handled = [number for number in numbers if is_interrupted_here and callable(signal.getsignal(number))]
    before = {number: signal.signal(number, lambda number, _: arrived.append(number)) for number in handled}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])
