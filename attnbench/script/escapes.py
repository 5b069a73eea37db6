"""Notices from outside that a command trains where attnbench is not: in a Python that has torch, but not our mark."""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from attnbench.command_line import why_it_skips_the_pth_file, why_it_trains_elsewhere
from attnbench.processes.keeper import send_to_all
from attnbench.script.names import MARK, ORDERS

_TORCH = b"libtorch_python"
_SECONDS_TO_IMPORT_TORCH = 10
_LEAST_PAUSE, _MOST_SHARE_OF_A_CORE = 0.2, 0.01


class Escapes:
    def __init__(self) -> None:
        self._next_look = 0.0
        self._inside: set[tuple[int, tuple[str, ...]]] = set()  # with torch; `exec` changes a process's words
        self._first_seen: dict[int, float] = {}

    def look(self, command: psutil.Process, *, with_itself: bool = False) -> str | None:
        """Say how the command has escaped, if it has. Call this as often as you like."""
        if sys.platform != "linux" or (began := time.monotonic()) < self._next_look:
            return None
        inside: dict[psutil.Process, bool] = {}  # whether each has torch
        outside: dict[psutil.Process, str] = {}
        for process in (*([command] if with_itself else []), *command.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                if not (words := process.cmdline()):  # it has ended
                    continue
                if (key := (process.pid, tuple(words))) in self._inside:
                    inside[process] = True
                    continue
                memory_map = Path(f"/proc/{process.pid}/maps").read_bytes()
                if MARK.encode() in memory_map:
                    inside[process] = _TORCH in memory_map
                    self._inside |= {key} if inside[process] else set()
                elif why := _why_not_inside(process, words) if _TORCH in memory_map else why_it_trains_elsewhere(words):
                    outside[process] = why
        self._next_look = began + max(_LEAST_PAUSE, (time.monotonic() - began) / _MOST_SHARE_OF_A_CORE)
        return next((why for process, why in outside.items() if not self._may_be_a_helper(process, inside)), None)

    def _may_be_a_helper(self, process: psutil.Process, inside: dict[psutil.Process, bool]) -> bool:
        """A script's server can have a Python of its own. The training then runs beside it, or has started it."""
        age = time.monotonic() - self._first_seen.setdefault(process.pid, time.monotonic())
        with suppress(psutil.Error):
            above = process.parents()
            for other, has_torch in inside.items():
                if other not in above and (has_torch or age < _SECONDS_TO_IMPORT_TORCH):
                    return True
                if has_torch and other.cmdline()[:1] != process.cmdline()[:1]:  # a launcher would use its own Python
                    return True
        return False


def _why_not_inside(process: psutil.Process, words: list[str]) -> str:
    if why := why_it_skips_the_pth_file(words):
        return why
    if ORDERS not in process.environ():
        return (
            f"the command starts {words[0]} without the variables that it was given, as `env -i` and `sudo` do, and "
            "attnbench gets in by those. Let it pass on all that begin with ATTNBENCH_"
        )
    return (
        f"attnbench is not installed for the script's Python, {words[0]}. Install attnbench into that environment "
        "with pip, and run the command from there"
    )


def end_this_process_if_it_escapes() -> None:
    """For `exec`, where this process becomes the command. The watcher is no child of it, which it might wait for."""
    command = psutil.Process()
    if child := os.fork():
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        if not os.fork():
            os.closerange(0, 2)  # whoever reads the script's output must not wait for this process
            _watch(command)
    finally:
        os._exit(0)


def _watch(command: psutil.Process) -> None:
    escapes = Escapes()
    while command.is_running() and command.status() != psutil.STATUS_ZOMBIE:
        if why := escapes.look(command, with_itself=True):
            print(f"attnbench exec: nothing would be swapped, since {why}.", file=sys.stderr, flush=True)
            send_to_all([command, *command.children(recursive=True)], signal.SIGKILL)
            return
        time.sleep(_LEAST_PAUSE / 2)
