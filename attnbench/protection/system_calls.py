"""The system calls that name a file, and the seccomp filter that holds them for an answer."""

import ctypes
import errno
import os
import platform
import struct
from dataclasses import dataclass
from enum import Enum, auto

from attnbench.protection import linux


class Action(Enum):
    OPEN = auto()  # for writing
    MAKE_FOLDER = auto()
    MAKE_OTHER = auto()  # a symbolic link, a pipe or a socket
    LINK = auto()
    RENAME = auto()
    REMOVE = auto()
    TRUNCATE = auto()
    SET_ATTRIBUTE = auto()  # its mode, owner, times or extended attributes
    ASK_TO_WRITE = auto()
    ENTER = auto()  # as the working folder
    LOOK = auto()  # it changes nothing


@dataclass(frozen=True)
class Named:
    """The places of the arguments that name a file: a descriptor, a path, or a path that starts at a descriptor."""

    descriptor: int | None
    path: int | None


@dataclass(frozen=True)
class SystemCall:
    numbers: tuple[int, int | None]  # on x86-64 and on ARM64
    action: Action
    file: Named
    follows_link: bool = False
    flags: int | None = None  # the place of that argument. The mode of a new file comes next
    source: Named | None = None
    fixed_flags: int = 0


WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
RENAME_NOREPLACE, RENAME_EXCHANGE = 1, 2
AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, _AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000
_PATH, _AT, _DESCRIPTOR = Named(None, 0), Named(0, 1), Named(0, None)
_ATTRIBUTE = Action.SET_ATTRIBUTE

CALLS = {
    "open": SystemCall((2, None), Action.OPEN, _PATH, True, flags=1),
    "openat": SystemCall((257, 56), Action.OPEN, _AT, True, flags=2),
    "creat": SystemCall((85, None), Action.OPEN, _PATH, True, fixed_flags=os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
    "mkdir": SystemCall((83, None), Action.MAKE_FOLDER, _PATH, flags=1),
    "mkdirat": SystemCall((258, 34), Action.MAKE_FOLDER, _AT, flags=2),
    "mknod": SystemCall((133, None), Action.MAKE_OTHER, _PATH),
    "mknodat": SystemCall((259, 33), Action.MAKE_OTHER, _AT),
    "symlink": SystemCall((88, None), Action.MAKE_OTHER, Named(None, 1)),
    "symlinkat": SystemCall((266, 36), Action.MAKE_OTHER, Named(1, 2)),
    "bind": SystemCall((49, 200), Action.MAKE_OTHER, Named(None, 1)),
    "link": SystemCall((86, None), Action.LINK, Named(None, 1), source=_PATH),
    "linkat": SystemCall((265, 37), Action.LINK, Named(2, 3), flags=4, source=_AT),
    "rename": SystemCall((82, None), Action.RENAME, Named(None, 1), source=_PATH),
    "renameat": SystemCall((264, 38), Action.RENAME, Named(2, 3), source=_AT),
    "renameat2": SystemCall((316, 276), Action.RENAME, Named(2, 3), flags=4, source=_AT),
    "unlink": SystemCall((87, None), Action.REMOVE, _PATH),
    "unlinkat": SystemCall((263, 35), Action.REMOVE, _AT, flags=2),
    "rmdir": SystemCall((84, None), Action.REMOVE, _PATH, fixed_flags=AT_REMOVEDIR),
    "truncate": SystemCall((76, 45), Action.TRUNCATE, _PATH, True),
    "chmod": SystemCall((90, None), _ATTRIBUTE, _PATH, True),
    "fchmod": SystemCall((91, 52), _ATTRIBUTE, _DESCRIPTOR),
    "fchmodat": SystemCall((268, 53), _ATTRIBUTE, _AT, True),
    "fchmodat2": SystemCall((452, 452), _ATTRIBUTE, _AT, True, flags=3),
    "chown": SystemCall((92, None), _ATTRIBUTE, _PATH, True),
    "fchown": SystemCall((93, 55), _ATTRIBUTE, _DESCRIPTOR),
    "lchown": SystemCall((94, None), _ATTRIBUTE, _PATH),
    "fchownat": SystemCall((260, 54), _ATTRIBUTE, _AT, True, flags=4),
    "utime": SystemCall((132, None), _ATTRIBUTE, _PATH, True),
    "utimes": SystemCall((235, None), _ATTRIBUTE, _PATH, True),
    "futimesat": SystemCall((261, None), _ATTRIBUTE, _AT, True),
    "utimensat": SystemCall((280, 88), _ATTRIBUTE, _AT, True, flags=3),
    "setxattr": SystemCall((188, 5), _ATTRIBUTE, _PATH, True),
    "lsetxattr": SystemCall((189, 6), _ATTRIBUTE, _PATH),
    "fsetxattr": SystemCall((190, 7), _ATTRIBUTE, _DESCRIPTOR),
    "removexattr": SystemCall((197, 14), _ATTRIBUTE, _PATH, True),
    "lremovexattr": SystemCall((198, 15), _ATTRIBUTE, _PATH),
    "fremovexattr": SystemCall((199, 16), _ATTRIBUTE, _DESCRIPTOR),
    "access": SystemCall((21, None), Action.ASK_TO_WRITE, _PATH, True, flags=1),
    "faccessat": SystemCall((269, 48), Action.ASK_TO_WRITE, _AT, True, flags=2),
    "faccessat2": SystemCall((439, 439), Action.ASK_TO_WRITE, _AT, True, flags=2),
    "chdir": SystemCall((80, 49), Action.ENTER, _PATH, True),
    "stat": SystemCall((4, None), Action.LOOK, _PATH),
    "newfstatat": SystemCall((262, 79), Action.LOOK, _AT, flags=3),
    "statx": SystemCall((332, 291), Action.LOOK, _AT, flags=2),
}
# These calls change a file only with one of these flags.
ONLY_WITH = {Action.OPEN: WRITING, Action.ASK_TO_WRITE: os.W_OK}
# A program that is told that the kernel lacks one of these uses an older call instead.
_WITH_HIDDEN_ARGUMENTS = {
    "openat2": (437, 437),
    "open_by_handle_at": (304, 265),
    "setxattrat": (463, 463),
    "removexattrat": (466, 466),
    "file_setattr": (469, 469),
}
_IO_URING_SETUP = (425, 425)
_SECCOMP = (317, 277)
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # in the order of `SystemCall.numbers`

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _HOLD, _ABSENT = 0x7FFF0000, 0x7FC00000, 0x50000 | errno.ENOSYS
_FIRST_OF_X32 = 0x40000000
_NO_NEW_PRIVILEGES, _SET_FILTER = 38, 1
# Without the first, an older kernel slows a filtered process down to shield it from Spectre.
_ALLOW_SPECULATION, _NEW_LISTENER, _NO_SIGNAL_WHILE_HELD = 4, 8, 32

_Instruction = tuple[int, int, int, int]  # what it does, how far it jumps if true and if false, and its constant


def _column() -> int:
    if platform.machine() not in _ARCHITECTURES:
        raise OSError(errno.ENOSYS, f"attnbench does not know the system calls of {platform.machine()}")
    return list(_ARCHITECTURES).index(platform.machine())


def by_number() -> dict[int, SystemCall]:
    return {number: call for call in CALLS.values() if (number := call.numbers[_column()]) is not None}


def install_filter(*, with_lookups: bool, with_io_uring: bool) -> int:
    """Filter this process and all that it starts. Return the descriptor on which their held calls arrive."""
    instructions = _program(with_lookups, with_io_uring)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    linux.call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    flags = _ALLOW_SPECULATION | _NEW_LISTENER
    try:
        return linux.call("syscall", _SECCOMP[_column()], _SET_FILTER, flags | _NO_SIGNAL_WHILE_HELD, program)
    except OSError as error:
        if error.errno != errno.EINVAL:  # that flag came with Linux 5.19
            raise
    return linux.call("syscall", _SECCOMP[_column()], _SET_FILTER, flags, program)


def _program(with_lookups: bool, with_io_uring: bool) -> list[_Instruction]:
    absent = [numbers[_column()] for numbers in _WITH_HIDDEN_ARGUMENTS.values()]
    absent += [] if with_io_uring else [_IO_URING_SETUP[_column()]]
    rules = {number: _rule(call, with_lookups) for number, call in by_number().items()}
    rules |= {number: [(_RETURN, 0, 0, _ABSENT)] for number in absent}
    # A 32-bit program has other numbers, and would slip through.
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURES[platform.machine()]), (_RETURN, 0, 0, _ABSENT)]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _FIRST_OF_X32), (_RETURN, 0, 0, _ABSENT)]
    for number, rule in rules.items():
        program += [(_IF_EQUAL, 0, len(rule), number), *rule]
    return [*program, (_RETURN, 0, 0, _ALLOW)]


def _rule(call: SystemCall, with_lookups: bool) -> list[_Instruction]:
    def by_flags(bits: int, if_any: int, if_none: int) -> list[_Instruction]:
        assert call.flags is not None
        load = (_LOAD, 0, 0, 16 + 8 * call.flags)
        return [load, (_IF_ANY_BIT, 0, 1, bits), (_RETURN, 0, 0, if_any), (_RETURN, 0, 0, if_none)]

    if call.action == Action.LOOK and not with_lookups:
        return [(_RETURN, 0, 0, _ALLOW)]
    if call.action == Action.LOOK and call.flags is not None:
        # The C library's `fstat` names no file. Its `lstat` resolves paths, which is half of all looks as torch loads.
        return by_flags(_AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW, _ALLOW, _HOLD)
    if call.action in ONLY_WITH and call.flags is not None and not with_lookups:
        return by_flags(ONLY_WITH[call.action], _HOLD, _ALLOW)
    return [(_RETURN, 0, 0, _HOLD)]
