"""The signals that end a run as Ctrl-C does."""

import os
import signal
import stat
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
    """For a scheduler's SIGTERM, and a closed terminal's SIGHUP."""
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if before[signal.SIGHUP] is not signal.SIG_IGN:  # as under nohup
        signal.signal(signal.SIGHUP, _hang_up)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
