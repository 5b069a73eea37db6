"""The lock that processes hold while they choose among kernels by timing them, so that no neighbour disturbs that."""

from pathlib import Path
from typing import Any

from filelock import FileLock

from attnbench.attention import compat


def tuning_lock(folder: Path) -> FileLock:
    """All processes that name this folder take turns."""
    return FileLock(folder / "tuning.lock")


def let_inductor_take(lock: FileLock, *, for_good: bool) -> None:
    """Make Inductor take the lock for each of its choices. With `for_good`, it keeps it until this process ends."""
    autotuner, method = compat.autotuner()
    choose = getattr(autotuner, method)

    def choose_in_turn(*arguments: Any, **named: Any) -> None:
        lock.acquire()
        try:
            choose(*arguments, **named)
        finally:
            if not for_good:
                lock.release()

    setattr(autotuner, method, choose_in_turn)
