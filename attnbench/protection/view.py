"""Answers a command's calls so that it changes a private view of the files, and never the real ones.

Everything is mounted read-only, so the kernel keeps the files safe whatever happens here. The answers only make the
command's changes work. Take `open("out/last.pt", "w")` on an old checkpoint: the call is held, an empty private file
is mounted over the checkpoint, and the call goes on. For a new file, the folder `out` is made private instead. A
removal or a rename is carried out here, since the kernel refuses both for an entry that is a mount.
"""

import errno
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import psutil

from attnbench.protection import linux
from attnbench.protection.private_folders import PrivateFolders, is_folder, remove
from attnbench.protection.requests import Listener, Request
from attnbench.protection.rules import SHARED_MEMORY, Rules, StartAgainError, holds_no_files, is_within
from attnbench.protection.system_calls import AT_REMOVEDIR, RENAME_EXCHANGE, RENAME_NOREPLACE, Action

_MOST_ENTRIES = 50_000  # each is a mount, and Linux allows 100,000
_FEW_ENTRIES = 2_000  # such a folder is made private ahead of need
_PARTIAL = ".attnbench-partial"


class View:
    def __init__(self, rules: Rules, base: Path, directory: Path) -> None:
        self.rules, self._attached = rules, set[Path]()
        wanted = [SHARED_MEMORY, Path(tempfile.gettempdir()).resolve(), directory, *rules.prepared]
        wanted += [next(filter(Path.is_dir, path.parents)) for path in rules.may_write if path.parents]
        wanted = [folder for folder in wanted if folder.is_dir()]  # asking also wakes an automounter
        self.private = PrivateFolders(base, on_disk=rules.on_disk)
        for folder in sorted(wanted):
            if folder in rules.prepared or not self._write_error(folder):
                self._make_private(folder)
            else:
                self._prepare_ahead(folder)
        self.private.mount(self.private.real(rules.ours), rules.ours_as_seen)
        for root in sorted(rules.may_write):
            self._attach(root)

    def attend(self) -> None:
        self._require_room()

    def clean_up(self, clean_the_caches: Callable[[], None]) -> None:
        self.private.leave()
        clean_the_caches()  # only now, since an entry is a mount in the view

    def _require_room(self, more_bytes: int = 0) -> None:
        if self.private.is_too_full(more_bytes):
            raise StartAgainError(replace(self.rules, on_disk=True))

    def answer(self, request: Request, listener: Listener) -> int | None:
        path, action = request.path, request.action
        if holds_no_files(path) or (is_within(path, self.rules.ours_as_seen) and not request.source):
            return None
        if action == Action.ASK_TO_WRITE:
            return 0 if linux.write_error(path, request.flags) == errno.EROFS and not self._write_error(path) else None
        if action == Action.ENTER:  # a process would keep the real folder once it is inside
            self._prepare_ahead(path)
            return None
        for each in filter(None, (request.source, path)):
            if (root := self.rules.allowed_root(each)) and root not in self._attached:
                self._attach(root)
        exists = os.path.lexists(path)
        if not exists and not request.creates:
            raise linux.error(errno.ENOENT)  # a read-only mount would give its own error first
        if exists and request.needs_a_free_name:
            return None  # it fails by itself
        if action == Action.REMOVE:
            self._remove(path, as_folder=bool(request.flags & AT_REMOVEDIR))
            return 0
        if request.source and (action == Action.RENAME or os.path.lexists(request.source)):
            (self._rename if action == Action.RENAME else self._link)(request.source, path, request.flags)
            return 0
        if not exists and self._is_root(path) and action in (Action.OPEN, Action.MAKE_FOLDER):
            return self._create_for_real(request, listener)
        if exists:
            self._let_it_change(request)
        else:
            self._open_up(path.parent)
        return self._with_a_fresh_descriptor(request, listener)

    def _let_it_change(self, request: Request) -> None:
        path, status = request.path, request.path.lstat()
        is_open = request.action == Action.OPEN
        if stat.S_ISLNK(status.st_mode) and not is_open:
            self._open_up(path.parent)
        elif stat.S_ISDIR(status.st_mode) and (not is_open or request.flags & os.O_TMPFILE == os.O_TMPFILE):
            self._make_private(path)
        elif stat.S_ISREG(status.st_mode) and not self._is_writable(path):
            if request.action != Action.SET_ATTRIBUTE and (error := self._write_error(path)):
                raise linux.error(error)
            self._require_room(0 if request.empties else status.st_size)
            self.private.make_file_private(path, with_contents=not request.empties)

    def _with_a_fresh_descriptor(self, request: Request, listener: Listener) -> int | None:
        """A descriptor that was opened before its folder became private still leads to the read-only one."""
        held = Path(f"/proc/{request.process}/fd/{request.descriptor}")
        if request.descriptor is None:
            return None
        if not request.names_a_path:
            return 0 if self.private.is_read_only(held) else None
        if self.private.is_read_only(held):
            fresh = os.open(held.readlink(), os.O_RDONLY | os.O_DIRECTORY)
            listener.hand_over(request, fresh, in_place_of=request.descriptor)
        return None

    def _is_writable(self, path: Path) -> bool:
        """Whether a change there is private already, or is meant to be real."""
        if self.private.is_read_only(path):
            return False
        if self.private.is_private(path) or self._is_real(path):
            return True
        # An automounter has mounted it since the command started, and it would be really written.
        raise self._start_again_with(path if path.is_dir() else path.parent)

    def _is_real(self, path: Path) -> bool:
        return is_within(path, self.rules.ours_as_seen) or self.rules.allowed_root(path) is not None

    def _write_error(self, path: Path) -> int:
        """Return the error that the command would get without the view."""
        error = linux.write_error(path)
        if error == errno.EROFS and linux.write_error(self.private.real(path)) != errno.EROFS:
            return 0
        return error

    def _open_up(self, folder: Path) -> None:
        """Let the command add and remove entries there, if it could without the view."""
        if error := self._write_error(folder):
            raise linux.error(error)
        self._make_private(folder)

    def _make_private(self, folder: Path) -> None:
        if self._is_writable(folder):
            return
        self._prepare_ahead(folder.parent)
        if self.private.has_any_below(folder) or _has_a_process_inside(folder):
            raise self._start_again_with(folder)
        if _has_more_entries(folder, _MOST_ENTRIES):
            raise self._give_up(f"{folder} has over {_MOST_ENTRIES:,} entries")
        try:
            self.private.make_folder_private(folder)
        except OSError as error:
            raise self._give_up(f"{folder} cannot be made private ({error.strerror})") from error

    def _prepare_ahead(self, folder: Path) -> None:
        """Make it and the folders above it private, from the top. That cannot be done once one below them is."""
        for each in (*reversed(folder.parents), folder):
            if (
                each.is_dir()
                and self.private.is_read_only(each)
                and not self._write_error(each)
                and not self.private.has_any_below(each)
                and not _has_more_entries(each, _FEW_ENTRIES)
                and not _has_a_process_inside(each)
            ):
                with suppress(PermissionError):  # it cannot be listed
                    self.private.make_folder_private(each)

    def _start_again_with(self, folder: Path) -> StartAgainError:
        if folder in self.rules.prepared:
            return self._give_up(f"{folder} cannot be made private")
        return StartAgainError(replace(self.rules, prepared=(*self.rules.prepared, folder)))

    def _give_up(self, why: str) -> StartAgainError:
        note = f"The script gets no private view of its files, since {why}. It is stopped before it changes an old one."
        return StartAgainError(replace(self.rules, mechanism="guard"), note)

    def _remove(self, path: Path, *, as_folder: bool) -> None:
        if is_folder(path) != as_folder:
            raise linux.error(errno.ENOTDIR if as_folder else errno.EISDIR)
        if as_folder and _has_more_entries(path, 0):
            raise linux.error(errno.ENOTEMPTY)
        self._open_up(path.parent)
        self._discard(path)

    def _discard(self, path: Path) -> None:
        self.private.discard(path)
        self.private.folders.discard(path)
        if self._is_root(path):
            with suppress(OSError):  # it is empty, and may stay while a hidden copy of its mount does
                remove(self.private.real(path))

    def _link(self, source: Path, target: Path, flags: int) -> None:
        if is_folder(source):
            raise linux.error(errno.EPERM)
        self._open_up(target.parent)
        try:
            os.link(source, target, follow_symlinks=False)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.copy2(source, target, follow_symlinks=False)

    def _rename(self, source: Path, target: Path, flags: int) -> None:
        is_a_folder = is_folder(source)
        if source == target:
            return
        for folder in (source.parent, target.parent):
            self._open_up(folder)
        if not self._is_root(target):
            try:
                linux.call("renameat2", linux.AT_FDCWD, source, linux.AT_FDCWD, target, flags)
            except OSError as error:
                if error.errno not in (errno.EBUSY, errno.EXDEV):
                    raise
            else:
                return
        if flags & RENAME_EXCHANGE or is_within(target, source):
            raise linux.error(errno.EINVAL)
        if os.path.lexists(target):
            if flags & RENAME_NOREPLACE:
                raise linux.error(errno.EEXIST)
            self._remove(target, as_folder=is_a_folder)
        if self._is_real(target):  # whoever reads it must never find half of it
            real = self.private.real(target) if self._is_root(target) else target
            real.parent.mkdir(parents=True, exist_ok=True)
            self._move(source, partial := real.with_name(real.name + _PARTIAL), keep_mounts=False)
            partial.replace(real)
            if self._is_root(target):
                self._attach(target)
        else:
            self._move(source, target, keep_mounts=True)

    def _move(self, source: Path, target: Path, *, keep_mounts: bool) -> None:
        """Move a file or a tree to a free name on another mount. What is a mount itself need not be copied."""
        if keep_mounts and linux.is_mount(source) and not self._is_real(source):
            self.private.move_mount(source, target)
            return
        if is_folder(source):
            self._make_private(source)
            target.mkdir()
            for entry in list(source.iterdir()):
                self._move(entry, target / entry.name, keep_mounts=keep_mounts)
            shutil.copystat(source, target)
        else:
            shutil.copy2(source, target, follow_symlinks=False)
        self._discard(source)

    def _is_root(self, path: Path) -> bool:
        """Whether it is really written, and its folder is not."""
        return self.rules.allowed_root(path) == path

    def _attach(self, root: Path) -> None:
        """Mount the real, writable file or folder in its place, if there is one yet."""
        self._attached.add(root)
        real = self.private.real(root)
        if not real.exists() or real.is_symlink():
            return
        if not os.path.lexists(root):
            for folder in reversed(root.parents):
                if not folder.exists():
                    self._open_up(folder.parent)
                    folder.mkdir()
            self._open_up(root.parent)
        self.private.mount(real, root)

    def _create_for_real(self, request: Request, listener: Listener) -> int:
        real = self.private.real(request.path)
        real.parent.mkdir(parents=True, exist_ok=True)
        if request.action == Action.MAKE_FOLDER:
            real.mkdir(request.flags, exist_ok=True)  # another start may just have made it
            self._attach(request.path)
            return 0
        descriptor = os.open(real, request.flags, 0o666)
        self._attach(request.path)
        return listener.hand_over(request, descriptor)


def _has_more_entries(folder: Path, most: int) -> bool:
    with suppress(PermissionError), os.scandir(folder) as entries:
        return next(islice(entries, most, None), None) is not None
    return False


def _has_a_process_inside(folder: Path) -> bool:
    """Such a process would go on seeing the real folder. For the root, that is every process."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if is_within(Path(process.cwd()), folder):
                return True
    return False
