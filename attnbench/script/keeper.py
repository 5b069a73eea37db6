"""The process that runs one start of a ranked command, and outlives it.

It protects the user's files, writes the command's output to the log, and watches that attnbench gets in. When the
command ends, or the main process asks or dies, it kills all that the command started and cleans up. A process group
would not do for that: torchrun gives each worker a session of its own.
"""

import os
import select
import shutil
import signal
import sys
import traceback
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil

from attnbench.processes.logs import LogWriter
from attnbench.protection import linux
from attnbench.protection.repeated_work import RepeatedWork
from attnbench.protection.rules import Rules, StartAgainError, StopError
from attnbench.protection.start import Protection
from attnbench.script.channel import Stopped
from attnbench.script.escapes import Escapes
from attnbench.script.names import KEEPER

_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36
_TICK_MS = 20
_CANNOT_START = 127


@dataclass(frozen=True)
class Launch:
    command: list[str]
    directory: Path
    environment: dict[str, str]  # on top of the keeper's own
    log: Path
    secrets: list[str]
    rules: Rules | None
    scratch: Path  # a folder that goes when the command has ended
    is_timed: bool  # the keeper then does no more than it must


@dataclass(frozen=True)
class StartAgain:
    rules: Rules
    note: str | None


@dataclass(frozen=True)
class MadeANamedFile:
    """A guarded command has made a file that another start of it would find."""


@dataclass(frozen=True)
class End:
    """The main process asks for this."""

    training_began: float | None = None


@dataclass(frozen=True)
class Gone:
    """All of the command's processes are, and what they left is cleaned up."""

    status: int | None  # as `subprocess` gives it, or None if the command had to be killed
    repeated_work: list[RepeatedWork]


def keep(descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    main = Connection(descriptor)
    _Keeper(main, main.recv()).run()


class _Keeper:
    def __init__(self, main: Connection, launch: Launch) -> None:
        self.main, self.launch = main, launch
        self.log = LogWriter(launch.log, launch.secrets)
        self.protection: Protection | None = None
        self.status: int | None = None
        self.end = End()
        self._output, self._their_output = os.pipe()
        self._is_told_to_end = self._has_told_of_a_file = False

    def run(self) -> None:
        if sys.platform == "linux":
            linux.call("prctl", _SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans then become ours, and not init's
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: setattr(self, "_is_told_to_end", True))
        try:
            if rules := self.launch.rules:
                lookups = not self.launch.is_timed
                self.protection = Protection(rules, self.launch.directory, self._tell_of_a_file, lookups=lookups)
            self._watch(os.fork() or self._become_the_command())
        except StopError as stop:
            self._tell(Stopped(str(stop)))
        except StartAgainError as again:
            self._tell(StartAgain(again.rules, again.note))
        finally:
            self._finish()

    def _become_the_command(self) -> NoReturn:
        launch = self.launch
        try:
            os.setsid()
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            os.dup2(self._their_output, 1)
            os.dup2(self._their_output, 2)
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
                signal.signal(number, signal.SIG_DFL)
            os.chdir(launch.directory)
            if sys.platform == "linux":
                linux.call("prctl", _SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL), 0, 0, 0)
            if self.protection:
                self.protection.apply()
            os.execvpe(launch.command[0], launch.command, os.environ | launch.environment | {KEEPER: str(os.getppid())})
        except BaseException:
            traceback.print_exc()
        os._exit(_CANNOT_START)

    def _watch(self, command: int) -> None:
        calls, escapes = self.protection.connect() if self.protection else None, Escapes()
        waiting = select.poll()
        for descriptor in filter(None, (self.main.fileno(), self._output, calls)):
            waiting.register(descriptor, select.POLLIN)
        while not self._is_told_to_end:
            for descriptor, event in waiting.poll(_TICK_MS):
                if descriptor == self._output:
                    self.log.write(os.read(self._output, 1 << 16))
                elif descriptor == self.main.fileno():
                    with suppress(EOFError, OSError):
                        self.end = self.main.recv()
                    return
                elif self.protection and event & select.POLLIN:
                    self.protection.serve()
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == command:
                self.status = os.waitstatus_to_exitcode(status)
                return
            if self.protection:
                self.protection.look_around()
            if not self.launch.is_timed and (why := escapes.look(psutil.Process())):
                raise StopError(why)

    def _finish(self) -> None:
        while processes := psutil.Process().children(recursive=True):
            # All are stopped first, so that none runs a handler or its next command when another dies.
            _send_to_all(processes, signal.SIGSTOP)
            if self.protection:
                self.protection.note_open_files(processes)
            _send_to_all(processes, signal.SIGKILL)
            psutil.wait_procs(processes, timeout=1)
        os.close(self._their_output)
        os.set_blocking(self._output, False)
        with suppress(BlockingIOError):
            while data := os.read(self._output, 1 << 16):
                self.log.write(data)
        self.log.close()
        repeated = []
        if self.protection:
            try:
                repeated = self.protection.repeated_work(self.end.training_began) if self.end.training_began else []
            finally:
                self.protection.clean_up()
        shutil.rmtree(self.launch.scratch, ignore_errors=True)
        self._tell(Gone(self.status, repeated))

    def _tell_of_a_file(self) -> None:
        if not self._has_told_of_a_file:
            self._has_told_of_a_file = True
            self._tell(MadeANamedFile())

    def _tell(self, message: object) -> None:
        with suppress(OSError):  # the main process has been killed, and cleaning up is all that is left
            self.main.send(message)


def _send_to_all(processes: list[psutil.Process], number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
