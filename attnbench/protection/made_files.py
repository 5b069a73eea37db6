"""The files that a guarded command has made among the user's own, which it may change and which go when it ends.

A real training may write to the same folder meanwhile, and even to the same name. So each folder is watched, and every
write in it must match one that the guard has let through. A file with any other write is no longer the command's.
"""

import os
import struct
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from attnbench.protection import linux
from attnbench.protection.private_folders import remove
from attnbench.protection.rules import holds_no_files, is_within

MODIFIED, WRITTEN, MOVED_IN, CREATED = 0x2, 0x8, 0x80, 0x100  # inotify's events. WRITTEN comes as a writer closes
_WATCHED = MODIFIED | WRITTEN | MOVED_IN | CREATED
_NOT_ONCE_REMOVED = 0x4000000
_EVENT = struct.Struct("iIII")


class MadeFiles:
    def __init__(self) -> None:
        self._events = linux.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._folders: dict[int, Path] = {}  # by the number of their watch
        self._expected: dict[Path, Counter[int]] = {}  # each file, with the events that its own changes will cause

    def __contains__(self, path: Path) -> bool:
        return path in self._expected

    def expect(self, path: Path, *events: int) -> None:
        """Call this before the change."""
        # Where no watch is left, the file is still removed at the end.
        with suppress(OSError):
            mask = _WATCHED | _NOT_ONCE_REMOVED
            self._folders[linux.call("inotify_add_watch", self._events, path.parent, mask)] = path.parent
        self._expected.setdefault(path, Counter()).update(events)

    def expect_rename(self, source: Path, target: Path) -> None:
        """The old names stay too, since the rename may fail. Whoever takes one later shows that by creating it."""

        def moved(path: Path) -> Path:
            return target / path.relative_to(source) if is_within(path, source) else path

        for path in [path for path in self._expected if is_within(path, source)]:
            self._expected[moved(path)] = self._expected[path].copy()
        self._folders = {watch: moved(folder) for watch, folder in self._folders.items()}
        self.expect(target, MOVED_IN)

    def forget_if_gone(self, path: Path) -> None:
        if not os.path.lexists(path):
            self._expected.pop(path, None)

    def notice_other_writers(self) -> None:
        with suppress(BlockingIOError):
            while data := os.read(self._events, 1 << 16):
                while data:
                    watch, event, _, length = _EVENT.unpack_from(data)
                    name, data = data[_EVENT.size :][:length].rstrip(b"\0"), data[_EVENT.size + length :]
                    # An event without a name is about the watched folder, and its parent's watch reports it too.
                    if name and watch in self._folders:
                        self._notice(self._folders[watch] / os.fsdecode(name), event & _WATCHED)

    def _notice(self, path: Path, event: int) -> None:
        expected = self._expected.get(path)
        if expected is None or not event or (event == MODIFIED and expected[WRITTEN]):  # the command has it open
            return
        if expected[event]:
            expected[event] -= 1
        else:
            del self._expected[path]

    def remove_all(self) -> None:
        """A folder stays if somebody else has put a file into it."""
        being_written = files_being_written(psutil.process_iter()) if self._expected else set()
        self.notice_other_writers()
        for folder in filter(Path.is_dir, sorted(self._expected)):
            if not folder.is_symlink() and not os.access(folder, os.W_OK | os.X_OK):
                folder.chmod(0o700)
        for path in sorted(self._expected, reverse=True):
            if path not in being_written:
                with suppress(OSError):
                    remove(path)


def files_being_written(processes: Iterable[psutil.Process]) -> set[Path]:
    found = set()
    for process in processes:
        with suppress(OSError):
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(OSError):
                    if link.lstat().st_mode & 0o200:  # the link's mode says how the file was opened
                        found.add(link.readlink())
    return {file for file in found if file.is_absolute() and not holds_no_files(file)}
