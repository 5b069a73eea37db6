"""Writes a process's output to its log, without secrets, and without letting a flood fill the disk."""

import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from attnbench.redaction import placeholder, redact, spellings

MAX_BYTES = 4 << 20
_KEPT = 1 << 19  # of each end
_LONG_LINE = 1 << 16
_HELD_BACK = 1 << 13  # of a long line, since a secret may have begun there
_TELLING = 4  # characters from a secret's start


class LogWriter:
    """Appends to a log, which other writers may share. A line waits in memory until it is whole and can be searched."""

    def __init__(self, file: Path, secrets: Sequence[str]) -> None:
        self._secrets, self._waiting = tuple(secrets), b""
        self._stream = file.open("a+b", buffering=0)

    def write(self, data: bytes) -> None:
        waiting = self._waiting + data
        end = max(waiting.rfind(b"\n"), waiting.rfind(b"\r")) + 1
        if len(waiting) - end > _LONG_LINE:
            end = self._cut_between_secrets(waiting)
        self._waiting = waiting[end:]
        if end:
            self._append(self._hidden(waiting[:end]))

    def close(self) -> None:
        """Write the last, unfinished line. Its process may have been killed halfway through a secret."""
        if self._stream.closed:
            return
        rest = self._hidden(self._waiting)
        starts = (os.fsencode(each[:n]) for each in spellings(self._secrets) for n in range(_TELLING, len(each)))
        if begun := max(filter(rest.endswith, starts), key=len, default=None):
            rest = rest.removesuffix(begun) + placeholder("").encode()
        self._append(rest)
        self._stream.close()

    def _hidden(self, data: bytes) -> bytes:
        return redact(data.decode(errors="surrogateescape"), self._secrets).encode(errors="surrogateescape")

    def _cut_between_secrets(self, data: bytes) -> int:
        whole = self._hidden(data)
        for cut in range(len(data) - _HELD_BACK, len(data) - _LONG_LINE, -_HELD_BACK):
            if self._hidden(data[:cut]) + self._hidden(data[cut:]) == whole:
                return cut
        return len(data)

    def _append(self, data: bytes) -> None:
        # A full disk must not stop the reading of a pipe, or the process behind it would hang. Saving the results
        # reports it.
        with suppress(OSError):
            self._stream.write(data)
            if self._stream.tell() > MAX_BYTES:
                self._cut_out_the_middle()

    def _cut_out_the_middle(self) -> None:
        """Keep both ends. The writers only append, so they go on at the new end."""
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(self._stream, fcntl.LOCK_EX)
        try:
            if (size := os.fstat(self._stream.fileno()).st_size) > MAX_BYTES:
                end = os.pread(self._stream.fileno(), _KEPT, size - _KEPT)
                self._stream.truncate(_KEPT)
                self._stream.write(b"\n[attnbench has cut the middle out of this log]\n" + end)
        finally:
            fcntl.flock(self._stream, fcntl.LOCK_UN)
