"""Keeps attnbench's own work off a GPU that one of its runs is timing."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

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
                held.enter_context(lock.acquire())
        yield
