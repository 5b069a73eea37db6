"""The process that starts one child, writes its output to the log, and outlives it.

It watches from outside, where no hang of the child's can reach. When the child ends, or the main process asks or dies,
it kills all that the child started. A process group would not do for that: torchrun gives each worker a session of
its own. This file is quick to import, since a script's keeper is a new Python.
"""

import os
import select
import signal
import sys
import time
import traceback
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil

from attnbench.processes.logs import LogWriter
from attnbench.protection import linux

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_TICK_MS = 20
_PIPE_BYTES = 1 << 16
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass(frozen=True)
class Log:
    """The main process's first message to a keeper. Any later one asks it to end the child."""

    file: Path
    secrets: list[str]


@dataclass(frozen=True)
class Running:
    pass


@dataclass(frozen=True)
class Gone:
    """All of the child's processes are, and what they left is cleaned up."""

    status: int | None  # as `subprocess` gives it, or None if the child had to be killed


class Kept(ABC):
    """What a keeper starts. It calls these methods in their order here, and all but `run` in its own process."""

    def set_up(self) -> bool:
        """Return False if the child is not to be started."""
        return True

    @abstractmethod
    def run(self) -> None:
        """Be the child."""

    def started(self) -> int | None:
        """Return a descriptor to wait for, if there is one."""
        return None

    def serve(self) -> bool:
        """Called whenever that descriptor is readable. Return False to end the child."""
        return True

    def attend(self) -> bool:
        """Called many times a second. Return False to end the child."""
        return True

    def before_the_kill(self, stopped: list[psutil.Process]) -> None:  # noqa: B027 (optional)
        pass

    def clean_up(self, last_message: object) -> None:  # noqa: B027 (optional)
        """`last_message` is the one with which the main process ended the child, if it did."""


def tell(main: Connection, message: object) -> None:
    with suppress(OSError):  # the main process has been killed, and cleaning up is all that is left
        main.send(message)


class Keeper:
    def __init__(self, main: Connection, log: Log, kept: Kept) -> None:
        self.main, self.log, self.kept = main, LogWriter(log.file, log.secrets), kept
        self._output, self._their_output = os.pipe()
        self._child = 0
        self._status: int | None = None
        self._last_message: object = None
        self._is_told_to_end = False

    def keep(self) -> None:
        if sys.platform == "linux":
            linux.call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans then become ours, and not init's
        handlers = {number: signal.signal(number, self._on_signal) for number in _ENDING_SIGNALS}
        try:
            if self.kept.set_up():
                self._child = os.fork()
                if not self._child:
                    for number, handler in handlers.items():
                        signal.signal(number, handler)
                    self._be_the_child()
                tell(self.main, Running())
                self._watch()
        finally:
            self._kill_all()
            self._finish_the_log()
            self.kept.clean_up(self._last_message)
        tell(self.main, Gone(self._status))

    def _on_signal(self, *_: object) -> None:
        self._is_told_to_end = True

    def _be_the_child(self) -> NoReturn:
        """It must never return into the keeper's code."""
        status = 1
        try:
            self.main.close()
            self.log.close()
            os.setsid()
            os.dup2(self._their_output, 1)
            os.dup2(self._their_output, 2)
            if sys.platform == "linux":
                linux.call("prctl", _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)
            self.kept.run()
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            with suppress(OSError):
                sys.stdout.flush()
                sys.stderr.flush()
            os._exit(status)

    def _watch(self) -> None:
        other, waiting = self.kept.started(), select.poll()
        for descriptor in filter(None, (self.main.fileno(), self._output, other)):
            waiting.register(descriptor, select.POLLIN)
        next_tick = 0.0
        while not self._is_told_to_end:
            events = dict(waiting.poll(_TICK_MS))
            if self._output in events:
                self.log.write(os.read(self._output, _PIPE_BYTES))
            if self.main.fileno() in events:
                with suppress(EOFError, OSError):
                    self._last_message = self.main.recv()
                return
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == self._child:
                self._status = os.waitstatus_to_exitcode(status)
                return
            if other and events.get(other, 0) & select.POLLIN and not self.kept.serve():
                return
            if time.monotonic() >= next_tick:  # the child waits for each of thousands of calls, so not after each
                if not self.kept.attend():
                    return
                next_tick = time.monotonic() + _TICK_MS / 1000

    def _kill_all(self) -> None:
        while processes := psutil.Process().children(recursive=True):
            # All are stopped first, so that none runs a handler or its next command when another dies.
            send_to_all(processes, signal.SIGSTOP)
            self.kept.before_the_kill(processes)
            send_to_all(processes, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.wait()
        if self._child and sys.platform != "linux":  # where orphans are no longer among the descendants
            with suppress(OSError):
                os.killpg(self._child, signal.SIGKILL)

    def _finish_the_log(self) -> None:
        os.set_blocking(self._output, False)  # our own copy of its other end is open, so it is never at its end
        with suppress(BlockingIOError):
            self.log.write(os.read(self._output, 16 * _PIPE_BYTES))
        self.log.close()


def send_to_all(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
