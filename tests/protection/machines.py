"""Runs a command as on another machine: python machines.py RESTRICTION,... COMMAND..."""

import ctypes
import errno
import os
import platform
import struct
import sys
from pathlib import Path

USER = 54321
libc = ctypes.CDLL(None, use_errno=True)
NUMBERS = {"x86_64": {"unshare": 272, "seccomp": 317}, "aarch64": {"unshare": 97, "seccomp": 277}}


def forbid(call):
    """This is how Docker does it."""
    rules = [(0x20, 0, 0, 0), (0x15, 0, 1, NUMBERS[platform.machine()][call]), (6, 0, 0, 0x50000 | errno.EPERM)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *x) for x in (*rules, (6, 0, 0, 0x7FFF0000))))
    assert libc.prctl(38, 1, 0, 0, 0) == 0
    assert libc.prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code)), 0, 0) == 0


def give_up_root():
    """Root's Python may lie in its home, so that folder is opened to others, in a mount namespace of its own."""
    closed = {
        folder
        for place in (sys.base_prefix, sys.prefix, __file__)
        for folder in Path(place).resolve().parents
        if not folder.stat().st_mode & 0o1
    }
    assert libc.unshare(0x20000) == 0
    assert libc.mount(None, b"/", None, 1 << 18 | 0x4000, None) == 0
    for folder in sorted(closed):
        real = f"/proc/self/fd/{os.open(folder, os.O_PATH)}"
        entries = [entry.name for entry in folder.iterdir() if entry.is_dir()]
        assert libc.mount(b"open", bytes(folder), b"tmpfs", 0, b"mode=755") == 0
        for name in entries:
            (folder / name).mkdir()
            assert libc.mount(f"{real}/{name}".encode(), bytes(folder / name), None, 0x5000, None) == 0
    os.setgroups([USER + 1])
    os.setgid(USER)
    os.setuid(USER)
    os.environ.update(USER="someone", LOGNAME="someone")


if __name__ == "__main__":
    restrictions = sys.argv[1].split(",")
    if "no rights" in restrictions and not os.geteuid():
        give_up_root()
    if "no namespaces" in restrictions:
        forbid("unshare")
    if "no seccomp" in restrictions:
        forbid("seccomp")
    os.execvp(sys.argv[2], sys.argv[2:])
