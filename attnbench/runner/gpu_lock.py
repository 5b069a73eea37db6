"""Keeps attnbench's own work off a GPU that one of its runs is timing."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from attnbench.report.progress import Progress

# Not TMPDIR, which schedulers make private to each job.
_SHARED = Path("/tmp") if Path("/tmp").is_dir() else Path(tempfile.gettempdir())


@contextmanager
def locked(uuids: Iterable[str], progress: Progress) -> Iterator[None]:
    with ExitStack() as held:
        for uuid in sorted(uuids):  # in one order for all, so that no two runs wait for each other
            lock = FileLock(_SHARED / f"attnbench-{uuid}.lock", mode=0o666)
            try:
                held.enter_context(lock.acquire(timeout=0))
            except Timeout:
                progress.note("Waiting for another run to finish with this GPU.")
                for holder in _holders(lock.lock_file):
                    progress.note(holder)
                held.enter_context(lock.acquire())
        yield


def _holders(file: str) -> list[str]:
    """Linux lists each lock with its process, and with its file as device:inode."""
    locks = Path("/proc/locks")
    rows = [line.split() for line in locks.read_text().splitlines()] if locks.exists() else []
    with suppress(psutil.Error, OSError):
        inode = Path(file).stat().st_ino
        holders = (psutil.Process(int(row[4])) for row in rows if row[1] == "FLOCK" and row[5].endswith(f":{inode}"))
        return [f"It is held by process {process.pid} of {process.username()}." for process in holders]
    return []
