"""The system calls that Python's standard library lacks."""

import ctypes
import errno
import os
import struct
from pathlib import Path
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)

AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW, _AT_RECURSIVE = 0x100, 0x8000
_BIND, _MOVE, _RECURSIVE = 0x1000, 0x2000, 0x4000
SLAVES = 1 << 19 | _RECURSIVE
_DETACH, _NO_FOLLOW = 2, 8
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_MOUNT_SETATTR = 442  # on every architecture
_MOUNT_ROOT = 0x2000  # among the attributes of statx


def call(name: str, *arguments: Any) -> int:
    """Call a function of the C library, and raise its error."""
    given = [
        os.fsencode(x) if isinstance(x, Path | str) else ctypes.c_long(x) if isinstance(x, int) else x
        for x in arguments
    ]
    result: int = getattr(_libc, name)(*given)
    if result < 0:
        raise error(ctypes.get_errno())
    return result


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def enter_mount_namespace() -> None:
    """A user without rights needs a user namespace too, and keeps their own ids in it."""
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", _NEW_MOUNTS)
    except PermissionError:
        call("unshare", _NEW_USERS | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")


def set_propagation(path: Path, kind: int) -> None:
    call("mount", None, path, None, kind, None)


def mount_memory(path: Path, size: int) -> None:
    call("mount", "attnbench", path, "tmpfs", 0, f"size={size},mode=700")


def bind(source: Path, target: Path) -> None:
    """Show a file or a folder at another place too, with all that is mounted below it."""
    call("mount", source, target, None, _BIND | _RECURSIVE, None)


def move_mount(source: Path, target: Path) -> None:
    call("mount", source, target, None, _MOVE, None)


def make_read_only(path: Path) -> None:
    """This holds for all that is mounted below it too."""
    attributes = struct.pack("4Q", 1, 0, 0, 0)
    call("syscall", _MOUNT_SETATTR, AT_FDCWD, path, _AT_RECURSIVE, attributes, len(attributes))


def is_mount(path: Path) -> bool:
    """`os.path.ismount` compares devices, and so misses a mount of the same disk."""
    status = ctypes.create_string_buffer(256)
    call("statx", AT_FDCWD, path, _AT_SYMLINK_NOFOLLOW, 0, status)
    return bool(struct.unpack_from("Q", status, 8)[0] & _MOUNT_ROOT)


def unmount_all(path: Path) -> None:
    while os.path.lexists(path) and is_mount(path):
        call("umount2", path, _DETACH | _NO_FOLLOW)


def write_error(path: Path, mode: int = os.W_OK) -> int:
    """Return the error that this user would get for writing there, or 0. The namespace's rights do not count."""
    return ctypes.get_errno() or errno.EACCES if _libc.access(os.fsencode(path), mode) else 0
