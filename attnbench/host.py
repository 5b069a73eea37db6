"""The cores and the memory that this process may use. Slurm, Docker and Kubernetes limit them through cgroups."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIPS = Path("/proc/self/cgroup")


def cores() -> int:
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if quota and quota[0].isdigit():
            counts.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(counts)


def seconds_without_a_core() -> float:
    """How long this thread has been ready to run, and has not. Only Linux tells."""
    statistics = Path("/proc/thread-self/schedstat")
    return int(statistics.read_text().split()[1]) / 1e9 if statistics.exists() else 0.0


def available_bytes() -> int:
    amounts = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            used = dict(zip(words[::2], words[1::2], strict=True))
            # Cached files make way, so they do not count.
            amounts.append(int(limit[0]) - int(used.get("anon") or used.get("total_rss") or 0))
    return max(0, min(amounts))


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and all above it, in both versions of cgroups. Any of them can set the limit."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (_MOUNT / controllers / group for group in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split() if os.access(file, os.R_OK) else []
