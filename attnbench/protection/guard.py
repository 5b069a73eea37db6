"""Answers a command's calls where it can have no private view: it may make new files, and change only those."""

import errno
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

from attnbench.protection import linux
from attnbench.protection.made_files import CREATED, MODIFIED, WRITTEN, MadeFiles
from attnbench.protection.private_folders import is_folder
from attnbench.protection.requests import Listener, Request
from attnbench.protection.rules import SHARED_MEMORY, Rules, StopError, argument_to_allow, holds_no_files, is_within
from attnbench.protection.system_calls import AT_REMOVEDIR, RENAME_EXCHANGE, RENAME_NOREPLACE, Action


class Guard:
    def __init__(self, rules: Rules, made_a_named_file: Callable[[], None]) -> None:
        """`made_a_named_file` is told of each new file that another start of the command would make or find too."""
        self.rules, self.made, self._made_a_named_file = rules, MadeFiles(), made_a_named_file
        self._temporary = (SHARED_MEMORY, Path(tempfile.gettempdir()).resolve())
        self._linked: set[tuple[int, int]] = set()  # old files that have got a second name, by device and inode

    def attend(self) -> None:
        self.made.notice_other_writers()

    def clean_up(self, clean_the_caches: Callable[[], None]) -> None:
        clean_the_caches()  # first, so that a folder that was made for them is empty
        self.made.remove_all()

    def answer(self, request: Request, listener: Listener) -> int | None:
        path, action = request.path, request.action
        if holds_no_files(path) or action in (Action.ASK_TO_WRITE, Action.ENTER):
            return None
        self.made.notice_other_writers()
        self.made.forget_if_gone(path)
        exists = os.path.lexists(path)
        if exists and (request.needs_a_free_name or (action == Action.RENAME and request.flags & RENAME_NOREPLACE)):
            return None  # it fails by itself
        if not exists and not request.creates:
            raise linux.error(errno.ENOENT)
        if action == Action.RENAME:
            assert request.source
            self._rename(request.source, path, exchanges=bool(request.flags & RENAME_EXCHANGE))
        elif not exists:
            self._create(request)
        elif action == Action.REMOVE:
            if is_folder(path) == bool(request.flags & AT_REMOVEDIR) and not (is_folder(path) and any(path.iterdir())):
                self._require_its_own(path, "remove")
        elif action == Action.SET_ATTRIBUTE and is_folder(path) and not self._is_its_own(path):
            return 0  # as after `cp -a` into it. A folder's times and mode decide nothing in a training
        else:
            self._change(request)
        return None

    def _create(self, request: Request) -> None:
        path = request.path
        if request.source and os.path.lexists(request.source) and not self._is_its_own(request.source):
            self._linked.add(_inode(request.source))
        if self._is_allowed(path):
            return
        self.made.expect(path, CREATED, *([WRITTEN] if request.action == Action.OPEN else []))
        if not self._is_temporary(request):
            self._made_a_named_file()

    def _is_temporary(self, request: Request) -> bool:
        """Such a file has a random name, which the mode of its creation or its beginning shows."""
        path = request.path
        is_exclusive = request.needs_a_free_name and (request.action != Action.MAKE_FOLDER or request.flags == 0o700)
        return any(each in self.made for each in path.parents) or (
            path.parent in self._temporary and (is_exclusive or path.name.startswith("tmp"))
        )

    def _change(self, request: Request) -> None:
        path, flags = request.path, request.flags
        if request.action == Action.SET_ATTRIBUTE:
            verb = "change the mode, owner or times of"
        elif not stat.S_ISREG(path.lstat().st_mode) or linux.write_error(path):
            return  # it is a pipe or the like, or the kernel refuses by itself
        elif request.action == Action.TRUNCATE or flags & os.O_TRUNC:
            verb = "overwrite"
        else:
            verb = "append to" if flags & os.O_APPEND else "write to"
        if _inode(path) in self._linked:
            raise self._stop(path, verb)
        self._require_its_own(path, verb)
        if request.action == Action.OPEN and path in self.made and flags & os.O_ACCMODE != os.O_RDONLY:
            self.made.expect(path, WRITTEN)
        elif request.action != Action.OPEN and path in self.made:
            self.made.expect(path, MODIFIED)

    def _rename(self, source: Path, target: Path, *, exchanges: bool) -> None:
        for path in (source, *(source.rglob("*") if is_folder(source) else ())):
            self._require_its_own(path, "rename" if path == source else "move")
        if os.path.lexists(target):
            self._require_its_own(target, "replace")
        if not exchanges and _cannot_be_renamed(source, target):
            return  # the kernel refuses it, so the record of the command's files must stay as it is
        if not self._is_allowed(target):
            if source not in self.made:  # it comes out of a place that may be written
                for path in (source, *(source.rglob("*") if is_folder(source) else ())):
                    self.made.expect(path)
            self.made.expect_rename(source, target)
            if not any(each in self.made for each in target.parents):
                self._made_a_named_file()

    def _is_allowed(self, path: Path) -> bool:
        return is_within(path, self.rules.ours) or self.rules.allowed_root(path) is not None

    def _is_its_own(self, path: Path) -> bool:
        return path in self.made or self._is_allowed(path)

    def _require_its_own(self, path: Path, verb: str) -> None:
        if not self._is_its_own(path):
            raise self._stop(path, verb)

    def _stop(self, path: Path, verb: str) -> StopError:
        return StopError(
            f"the script was about to {verb} {path}, so it was stopped, and the file is as it was. It cannot be given "
            "a private view of its files here, so move its earlier output away, or give it another place to write "
            f"to. If the file may be lost, add before `--`: {argument_to_allow([*self.rules.may_write, path])}"
        )


def _cannot_be_renamed(source: Path, target: Path) -> bool:
    if not target.parent.is_dir() or is_within(target, source):
        return True
    if not os.path.lexists(target):
        return False
    return is_folder(source) != is_folder(target) or (is_folder(target) and any(target.iterdir()))


def _inode(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_dev, status.st_ino
