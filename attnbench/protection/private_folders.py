"""A read-only copy of all mounts, in which single folders and files are made private.

A private folder is a scratch folder that is mounted over the real one. Each entry of the real one is mounted into it,
still read-only. So nothing is copied but the files that are changed, and those that are read are the real ones, at
their own speed. overlayfs does the same by itself, but slows every `open`, and fails a user without rights on folders
that have a mount below them or another's owner above them.
"""

import errno
import os
import shutil
import stat
from contextlib import suppress
from itertools import count
from pathlib import Path

from attnbench import host
from attnbench.protection import linux
from attnbench.protection.rules import SHARED_MEMORY, is_within

_SHARE_OF_FREE_MEMORY = 0.25
_MOUNTS = ("memory", "shared", "root")
# The entry has just gone, or is a mount that this user cannot reach anyway.
_OUT_OF_REACH = (errno.ENOENT, errno.EACCES, errno.ENOTCONN, errno.ESTALE)


class PrivateFolders:
    """Making one moves this process into the view. Only `real` then reaches the files outside."""

    def __init__(self, base: Path, *, on_disk: bool) -> None:
        """`base` is an empty folder. In memory, what lies there is gone with the last process, even after a kill."""
        linux.enter_mount_namespace()
        linux.set_propagation(Path("/"), linux.SLAVES)  # an automounter's later mounts still arrive
        self._outside = Path(f"/proc/self/fd/{os.open('/', os.O_PATH)}")
        self._base = base
        disk, memory, shared, root = (base / name for name in ("disk", *_MOUNTS))
        for folder in (disk, memory, shared, root):
            folder.mkdir()
        linux.bind(Path("/"), root)
        linux.make_read_only(root)
        for name in ("dev", "proc", "sys"):
            linux.bind(Path("/", name), root / name)
        linux.make_read_only(root / SHARED_MEMORY.relative_to("/"))
        available = host.available_bytes()
        linux.mount_memory(memory, available)
        linux.mount_memory(shared, shutil.disk_usage(SHARED_MEMORY).total)
        self._most_bytes = None if on_disk else _SHARE_OF_FREE_MEMORY * available
        self._scratch, self._shared = self.real(disk if on_disk else memory), self.real(shared)
        self._numbers = count()
        self.folders: set[Path] = set()
        os.chroot(root)
        os.chdir("/")
        self._devices = {self._scratch.stat().st_dev, self._shared.stat().st_dev}

    def leave(self) -> None:
        """Go back to the real files, and throw the view away."""
        os.chroot(self._outside)
        os.chdir("/")
        for name in reversed(_MOUNTS):
            self.discard(self._base / name)
        shutil.rmtree(self._base, ignore_errors=True)  # only now that it no longer leads to any real file

    def real(self, path: Path) -> Path:
        return self._outside / path.relative_to("/")

    def is_read_only(self, path: Path) -> bool:
        return bool(os.statvfs(path).f_flag & os.ST_RDONLY)

    def is_private(self, path: Path) -> bool:
        return not self.is_read_only(path) and path.stat().st_dev in self._devices

    def is_too_full(self, more_bytes: int = 0) -> bool:
        return self._most_bytes is not None and shutil.disk_usage(self._scratch).used + more_bytes > self._most_bytes

    def has_any_below(self, folder: Path) -> bool:
        return any(is_within(each, folder) for each in self.folders)

    def make_folder_private(self, folder: Path) -> None:
        """Other processes see either the real folder or the whole private one."""
        twin = (self._shared if is_within(folder, SHARED_MEMORY) else self._scratch) / str(next(self._numbers))
        twin.mkdir()
        linux.bind(twin, twin)  # so that it can be moved with its mounts. Copies of them would keep their places busy
        for name in os.listdir(folder):
            source, target = folder / name, twin / name
            try:
                if source.is_symlink():
                    target.symlink_to(source.readlink())
                else:
                    self.mount(source, target)
            except OSError as error:
                if error.errno not in _OUT_OF_REACH:
                    raise
        _copy_attributes(folder, twin)
        linux.move_mount(twin, folder)
        self.folders.add(folder)
        if folder == Path("/"):  # a process keeps the root that it has
            os.chroot("/..")
            os.chdir("/")

    def make_file_private(self, file: Path, *, with_contents: bool) -> None:
        twin = self._scratch / str(next(self._numbers))
        if with_contents:
            shutil.copyfile(file, twin)
        else:
            twin.touch()
        _copy_attributes(file, twin)
        linux.bind(twin, file)

    def mount(self, source: Path, target: Path) -> None:
        if not os.path.lexists(target):
            _make_a_place_for(source, target)
        linux.bind(source, target)

    def move_mount(self, source: Path, target: Path) -> None:
        _make_a_place_for(source, target)
        linux.move_mount(source, target)
        self.discard(source)
        self.folders = {target / each.relative_to(source) if is_within(each, source) else each for each in self.folders}

    def discard(self, path: Path) -> None:
        """Take a file or an empty folder out of a private folder."""
        linux.unmount_all(path)
        remove(path)


def _copy_attributes(path: Path, twin: Path) -> None:
    status = path.stat()
    with suppress(OSError):  # only root can. Others own the twin, and get as its owner the rights that they had
        os.chown(twin, status.st_uid, status.st_gid)
    rights = (stat.S_IRUSR, os.R_OK), (stat.S_IWUSR, os.W_OK), (stat.S_IXUSR, os.X_OK)
    own = sum(bit for bit, mode in rights if os.geteuid() and linux.write_error(path, mode) in (0, errno.EROFS))
    twin.chmod(stat.S_IMODE(status.st_mode) | own)
    os.utime(twin, ns=(status.st_atime_ns, status.st_mtime_ns))


def _make_a_place_for(source: Path, target: Path) -> None:
    if source.is_dir():
        target.mkdir()
    else:
        os.mknod(target)


def is_folder(path: Path) -> bool:
    return stat.S_ISDIR(path.lstat().st_mode)


def remove(path: Path) -> None:
    (os.rmdir if is_folder(path) else os.unlink)(path)
