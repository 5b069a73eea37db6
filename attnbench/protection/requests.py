"""Receives the system calls that the filter holds, reads which files they name, and answers them."""

import ctypes
import errno
import fcntl
import os
import re
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from attnbench.protection import linux, system_calls
from attnbench.protection.system_calls import (
    AT_SYMLINK_FOLLOW,
    AT_SYMLINK_NOFOLLOW,
    CALLS,
    ONLY_WITH,
    Action,
    Named,
    SystemCall,
)

_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_GO_ON, _AT_THIS_NUMBER, _WAKE_ON_THIS_CORE = 1, 1, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")
_LONGEST_PATH, _MOST_LINKS = 4096, 40
_OWN_PROCESS = re.compile(r"^/(proc/self|proc/thread-self|dev(?=/fd/))(?=/)")


@dataclass(frozen=True)
class Request:
    """One held call. An answer of None lets the kernel carry it out, and a number is its result."""

    id: int
    process: int
    action: Action
    path: Path  # absolute, with its links resolved
    flags: int  # for a new folder, its mode
    source: Path | None = None  # of a rename or a link
    descriptor: int | None = None  # the one that the path starts at, or that stands for the file
    names_a_path: bool = True

    @property
    def creates(self) -> bool:
        """Whether it makes the file, should there be none."""
        made = (Action.MAKE_FOLDER, Action.MAKE_OTHER, Action.LINK, Action.RENAME)
        return self.action in made or (self.action == Action.OPEN and bool(self.flags & os.O_CREAT))

    @property
    def empties(self) -> bool:
        return self.action == Action.OPEN and bool(self.flags & os.O_TRUNC)

    @property
    def needs_a_free_name(self) -> bool:
        made = (Action.MAKE_FOLDER, Action.MAKE_OTHER, Action.LINK)
        return self.action in made or (self.creates and self.action == Action.OPEN and bool(self.flags & os.O_EXCL))


class Listener:
    def __init__(self, descriptor: int) -> None:
        self.descriptor, self._calls = descriptor, system_calls.by_number()
        with suppress(OSError):  # it came with Linux 6.6, and only shortens the wait
            fcntl.ioctl(descriptor, _SET_FLAGS, _WAKE_ON_THIS_CORE)

    def serve(self, answer: Callable[[Request], int | None], looked_for: Callable[[int, str], None]) -> None:
        """Answer one call. An OSError of `answer` becomes the call's error. Any other leaves the call held."""
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, _RECEIVE, notification)
        except FileNotFoundError:  # its process has been killed
            return
        own, process, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
        try:
            request = _read(own, process, self._calls[number], arguments, looked_for)
            result = None if request is None else answer(request)
            response = (0, 0, _GO_ON) if result is None else (result, 0, 0)
        except OSError as error:
            response = (0, -(error.errno or errno.EIO), 0)
        with suppress(FileNotFoundError):
            fcntl.ioctl(self.descriptor, _SEND, struct.pack("QqiI", own, *response))

    def hand_over(self, request: Request, descriptor: int, *, in_place_of: int | None = None) -> int:
        """Give the request's process one of our descriptors, and return the number that it has there."""
        how = 0 if in_place_of is None else _AT_THIS_NUMBER
        order = bytearray(struct.pack("QIIII", request.id, how, descriptor, in_place_of or 0, os.O_CLOEXEC))
        try:
            return int(fcntl.ioctl(self.descriptor, _ADD_DESCRIPTOR, order))
        finally:
            os.close(descriptor)


def _read(
    own: int, process: int, call: SystemCall, arguments: list[int], looked_for: Callable[[int, str], None]
) -> Request | None:
    """Return None for a call that can change no file."""
    flags = call.fixed_flags if call.flags is None else arguments[call.flags] & 0xFFFFFFFF
    descriptor, text = _name(process, call, call.file, arguments)
    if call.action == Action.LOOK or (call.action in ONLY_WITH and not flags & ONLY_WITH[call.action]):
        if descriptor is None:
            looked_for(process, text)
        return None
    if not text and descriptor is None:
        return None
    path = _resolve(process, descriptor, text, follow=call.follows_link and not _stops_at_a_link(call.action, flags))
    source = None
    if call.source:
        follow = call.action == Action.LINK and bool(flags & AT_SYMLINK_FOLLOW)
        source = _resolve(process, *_name(process, call, call.source, arguments), follow=follow)
    return Request(own, process, call.action, path, flags, source, descriptor, names_a_path=bool(text))


def _stops_at_a_link(action: Action, flags: int) -> bool:
    if action == Action.OPEN:
        return bool(flags & os.O_NOFOLLOW or (flags & os.O_CREAT and flags & os.O_EXCL))
    return action == Action.SET_ATTRIBUTE and bool(flags & AT_SYMLINK_NOFOLLOW)


def _name(process: int, call: SystemCall, named: Named, arguments: list[int]) -> tuple[int | None, str]:
    """Read a descriptor and a path. The descriptor is None where it plays no part."""
    text = b""
    if named.path is not None and arguments[named.path]:
        memory = os.open(f"/proc/{process}/mem", os.O_RDONLY)
        try:
            text = os.pread(memory, _LONGEST_PATH, arguments[named.path])
        finally:
            os.close(memory)
    if call is CALLS["bind"]:  # its address holds the family, and then the path
        text = text[2 : arguments[2]] if struct.unpack_from("H", text)[0] == socket.AF_UNIX else b""
    path = os.fsdecode(text.partition(b"\0")[0])
    descriptor = linux.AT_FDCWD if named.descriptor is None else ctypes.c_int(arguments[named.descriptor]).value
    return None if descriptor == linux.AT_FDCWD or path.startswith("/") else descriptor, path


def _resolve(process: int, descriptor: int | None, text: str, *, follow: bool) -> Path:
    """Find the file as that process would. A folder that cannot be reached raises the error that it would get."""
    start = f"/proc/{process}/cwd" if descriptor is None else f"/proc/{process}/fd/{descriptor}"
    if not text:
        return Path(_target_of(start, f"/proc/{process}/fd"))
    path = os.path.join(start, text)  # noqa: PTH118 (pathlib would drop a final `.`, and takes longer)
    for _ in range(_MOST_LINKS):
        folder, name = os.path.split(_OWN_PROCESS.sub(f"/proc/{process}", path).rstrip("/") or "/")
        if name in ("", ".", ".."):
            return Path(_real_folder(f"{folder}/{name}"))
        folder = _real_folder(folder)
        path = f"{folder.rstrip('/')}/{name}"
        if not follow or not os.path.islink(path):  # noqa: PTH114
            return Path(path)
        path = _target_of(path, folder)
    raise linux.error(errno.ELOOP)


def _target_of(link: str, folder: str) -> str:
    """In /proc, the link to a pipe or to a removed file has no path behind it, and then stands for itself."""
    target = os.path.join(folder, os.readlink(link))  # noqa: PTH115, PTH118
    return f"{link}-unnamed" if link.startswith("/proc/") and not os.path.lexists(target) else target


def _real_folder(folder: str) -> str:
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")  # noqa: PTH115
    finally:
        os.close(descriptor)
