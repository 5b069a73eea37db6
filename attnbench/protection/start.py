"""One start of a command under protection, as its keeper sees it."""

import errno
import os
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

from attnbench.protection import linux, system_calls
from attnbench.protection.guard import Guard
from attnbench.protection.made_files import files_being_written
from attnbench.protection.repeated_work import Lookups, RepeatedWork
from attnbench.protection.requests import Listener, Request
from attnbench.protection.rules import Rules
from attnbench.protection.system_calls import Action
from attnbench.protection.view import View


class Protection:
    """Make it, fork, and call `apply` in the child and `connect` in the parent. Then `serve` and `attend`."""

    def __init__(self, rules: Rules, directory: Path, made_a_named_file: Callable[[], None], *, lookups: bool) -> None:
        """With `lookups`, every look at a file is held too, to find repeated work. That is for an untimed start."""
        self.rules, self.lookups = rules, Lookups(rules) if lookups else None
        self._ends = socket.socketpair()
        self._begun_in_caches: set[Path] = set()
        self._being_written: set[Path] = set()
        self.mechanism: View | Guard
        if rules.mechanism == "view":
            self.mechanism = View(rules, Path(tempfile.mkdtemp(prefix="view-", dir=rules.ours.parent)), directory)
        else:
            self.mechanism = Guard(rules, made_a_named_file)

    def apply(self) -> None:
        # io_uring opens files with no system call. In the view, the read-only mounts hold it too.
        listener = system_calls.install_filter(
            with_lookups=self.lookups is not None, with_io_uring=self.rules.mechanism == "view"
        )
        socket.send_fds(self._ends[1], [b"l"], [listener])
        os.close(listener)

    def connect(self) -> int:
        """Return the descriptor that becomes readable when there is a call to serve."""
        self._ends[1].close()
        descriptors = socket.recv_fds(self._ends[0], 1, 1)[1]
        if not descriptors:
            raise OSError("the kernel refuses a seccomp filter with a listener")
        self._listener = Listener(descriptors[0])
        return descriptors[0]

    def serve(self) -> None:
        """Answer one call. This can raise StopError or StartAgainError, and then leaves the call held."""
        self._listener.serve(self._answer, self.lookups.looked_for if self.lookups else lambda process, path: None)

    def attend(self) -> None:
        """Call this many times a second. It can raise the same errors."""
        self.mechanism.attend()

    def _answer(self, request: Request) -> int | None:
        path = request.path
        if request.action not in (Action.ASK_TO_WRITE, Action.ENTER):
            if self.rules.cache_entry(path):
                if (request.creates and not os.path.lexists(path)) or request.empties:
                    self._begun_in_caches.add(path)
            elif not self.rules.allowed_root(path):
                if "__pycache__" in path.parts and (request.creates or request.action == Action.OPEN):
                    raise linux.error(errno.EACCES)  # Python goes on without, and has no reason to be stopped
                if self.lookups and request.creates:
                    self.lookups.made(path)
        return self.mechanism.answer(request, self._listener)

    def note_open_files(self, processes: Iterable[psutil.Process]) -> None:
        """Call this when the command's processes have been stopped, and before they are killed."""
        self._being_written |= files_being_written(processes)

    def repeated_work(self, training_began: float) -> list[RepeatedWork]:
        return self.lookups.repeated_work(training_began, self._being_written) if self.lookups else []

    def has_held_up(self, began: float, ended: float) -> bool:
        return bool(self.lookups and self.lookups.have_held_up(began, ended))

    def clean_up(self) -> None:
        """Call this when all of the command's processes are gone."""
        self.mechanism.clean_up(self._clean_the_caches)

    def _clean_the_caches(self) -> None:
        """An entry that this start began goes whole, since its other files would pass for all of it."""
        unfinished = self._being_written & self._begun_in_caches
        others = files_being_written(psutil.process_iter()) if unfinished else set()
        for file in unfinished - others:
            entry = self.rules.cache_entry(file)
            assert entry
            if entry != file and entry in self._begun_in_caches and not any(entry in x.parents for x in others):
                shutil.rmtree(entry, ignore_errors=True)
            else:
                file.unlink(missing_ok=True)
