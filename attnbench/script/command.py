"""A script's command as its keeper runs it: the user's files are protected, and an escape is noticed."""

import os
import shutil
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from attnbench.processes.keeper import Keeper, Kept, Log, tell
from attnbench.protection.rules import Rules, StartAgainError, StopError
from attnbench.protection.start import Protection
from attnbench.script.channel import Stopped
from attnbench.script.escapes import Escapes
from attnbench.script.names import KEEPER


@dataclass(frozen=True)
class MadeANamedFile:
    """A guarded command has made a file that another start of it would find."""


@dataclass(frozen=True)
class FirstSteps:
    """The last message to the keeper of a start that has recorded. Its times are seconds since 1970."""

    training_began: float
    timed: tuple[float, float]


@dataclass(frozen=True)
class HeldUp:
    """The first start's steps looked at so many files that watching those made them slower."""


@dataclass
class Command(Kept):
    words: list[str]
    directory: Path
    environment: dict[str, str]  # on top of the keeper's own
    rules: Rules | None
    scratch: Path  # a folder that goes when the command has ended
    is_timed: bool  # the keeper then does no more than it must

    def keep(self, main: Connection, log: Log) -> None:
        self._main, self._escapes = main, Escapes()
        self._protection: Protection | None = None
        Keeper(main, log, self).keep()

    def set_up(self) -> bool:
        tell_once = cache(partial(tell, self._main, MadeANamedFile()))
        try:
            if self.rules:
                self._protection = Protection(self.rules, self.directory, tell_once, lookups=not self.is_timed)
        except StartAgainError as again:
            tell(self._main, again)
            return False
        return True

    def run(self) -> None:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.chdir(self.directory)
        if self._protection:
            self._protection.apply()
        os.execvpe(self.words[0], self.words, os.environ | self.environment | {KEEPER: str(os.getppid())})

    def started(self) -> int | None:
        return self._protection.connect() if self._protection else None

    def serve(self) -> bool:
        assert self._protection
        return self._may_go_on_after(self._protection.serve)

    def attend(self) -> bool:
        return self._may_go_on_after(self._look_around)

    def _look_around(self) -> None:
        if self._protection:
            self._protection.attend()
        if not self.is_timed and (why := self._escapes.look(psutil.Process())):
            raise StopError(why)

    def _may_go_on_after(self, work: Callable[[], None]) -> bool:
        try:
            work()
        except StopError as stop:
            tell(self._main, Stopped(str(stop)))
        except StartAgainError as again:
            tell(self._main, again)
        else:
            return True
        return False

    def before_the_kill(self, stopped: list[psutil.Process]) -> None:
        if self._protection:
            self._protection.note_open_files(stopped)

    def clean_up(self, last_message: object) -> None:
        if self._protection:
            try:
                if isinstance(last_message, FirstSteps):
                    for work in self._protection.repeated_work(last_message.training_began):
                        tell(self._main, work)
                    if self._protection.has_held_up(*last_message.timed):
                        tell(self._main, HeldUp())
            finally:
                self._protection.clean_up()
        shutil.rmtree(self.scratch, ignore_errors=True)


def keep(descriptor: int) -> None:
    """Be the keeper. The main process sends the log first, and then the command."""
    main = Connection(descriptor)
    log, command = main.recv(), main.recv()
    command.keep(main, log)
