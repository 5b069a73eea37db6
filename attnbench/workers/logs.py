"""Keeps a process that floods its log from filling the disk."""

from contextlib import suppress
from pathlib import Path

MAX_BYTES = 4 << 20
_KEPT = 1 << 19  # of each end


def trim(log: Path) -> None:
    """Cut out its middle. Its writers only append, so they go on at the new end."""
    with suppress(FileNotFoundError):
        if log.stat().st_size > MAX_BYTES:
            with log.open("r+b") as stream:
                stream.seek(-_KEPT, 2)
                end = stream.read(_KEPT)
                stream.seek(_KEPT)
                stream.write(b"\n[attnbench has cut the middle out of this log]\n" + end)
                stream.truncate()
