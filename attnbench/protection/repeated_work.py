"""Finds the files that a script looks for, misses, and then takes long to make. Every start would make them again."""

import os
import time
from collections import deque
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from attnbench.protection.rules import Rules

_COSTLY_SECONDS = 2.0
_STAMP_LAG = 0.02  # seconds; Linux stamps a file with a clock that may tick only every 10 ms
_MOST_PATHS = 200_000
_LOOKS_THAT_SLOW = 1000  # a second; each holds its process for some tens of microseconds
_CODE = (".py", ".pyc", ".so")
# A script writes such files into a new output folder, however long its model took to load.
_NOTES, _NOTE_BYTES = (".json", ".yaml", ".yml", ".toml", ".txt", ".log", ".md", ".py", ".csv"), 64 << 10


@dataclass(frozen=True)
class RepeatedWork:
    path: Path
    seconds: float


class Lookups:
    def __init__(self, rules: Rules) -> None:
        self.rules = rules
        self._first_looked_for: dict[str, float] = {}
        self._made_at: dict[Path, float] = {}
        self._times = deque[float](maxlen=_MOST_PATHS)

    def looked_for(self, process: int, path: str) -> None:
        self._times.append(time.time())
        if "-packages" in path or path.endswith(_CODE) or len(self._first_looked_for) > _MOST_PATHS:
            return
        if not path.startswith("/"):
            path = f"{os.readlink(f'/proc/{process}/cwd')}/{path}"  # noqa: PTH115 (the script waits meanwhile)
        if not os.path.lexists(path):
            self._first_looked_for.setdefault(path, time.time())

    def have_held_up(self, began: float, ended: float) -> bool:
        return sum(began <= each <= ended for each in self._times) > _LOOKS_THAT_SLOW * (ended - began)

    def made(self, path: Path) -> None:
        self._made_at.setdefault(path, time.time())

    def repeated_work(self, training_began: float, being_written: Container[Path]) -> list[RepeatedWork]:
        """What is still written once the training has begun is its output, and must not be kept."""
        found: dict[Path, float] = {}
        for text, looked in self._first_looked_for.items():
            if not os.path.lexists(text):
                continue
            path = Path(text).resolve()
            files = [file for file in (path, *path.rglob("*")) if file.is_file() and not self.rules.allowed_root(file)]
            made = min((self._made_at[each] for each in (path, *path.parents) if each in self._made_at), default=None)
            if made is None or not files or any(file in being_written for file in files):
                continue
            with suppress(OSError):
                finished = max(file.stat().st_mtime for file in files)
                is_output = path.is_dir() and made - looked < _COSTLY_SECONDS and all(map(_is_a_note, files))
                if looked + _COSTLY_SECONDS <= finished <= training_began - _STAMP_LAG and not is_output:
                    found[path] = max(found.get(path, 0), finished - looked)
        # A folder that is only made for such a file is named by that file.
        innermost = [path for path in found if not any(path in other.parents for other in found)]
        return [RepeatedWork(path, found[path]) for path in sorted(innermost, key=lambda path: -found[path])]


def _is_a_note(file: Path) -> bool:
    return (file.suffix in _NOTES or "tfevents" in file.name) and file.stat().st_size < _NOTE_BYTES
