"""Stops a script that is being ranked before it changes a file that was there. It needs only the standard library."""

from __future__ import annotations

import functools
import json
import os
import re
import shlex
import stat
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_TRUNC
_LIBRARIES = (os.path.dirname(os.__file__), "site-packages", "dist-packages", "<", __file__)  # noqa: PTH120


def append_line(file: str | Path, value: Any) -> None:
    """Several processes share these files. One write to the end of a file is never mixed with another."""
    descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, (json.dumps(value) + "\n").encode())
    finally:
        os.close(descriptor)


def lines_in(file: str | Path) -> list[Any]:
    """Read what `append_line` wrote. A line that is still being written is left for the next time."""
    text = Path(file).read_text() if Path(file).exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def wait_to_be_killed(keeper: int) -> NoReturn:
    """Exiting would run the script's handlers, and let a shell script go on to its next line."""
    try:
        while True:
            os.kill(keeper, 0)
            time.sleep(0.05)
    finally:
        os._exit(1)


class Guard:
    def __init__(self, orders: dict[str, Any]) -> None:
        self.events, self.made = Path(orders["folder"], "events"), Path(orders["made"])
        self.may_write = orders["may_write"]
        self.allowed = [Path(path) for path in (*self.may_write, *orders["caches"], "/dev", "/proc", "/sys")]
        self.keeper = int(os.environ["ATTNBENCH_KEEPER"])
        self.began = orders["began"]
        self._ours: set[Path] = set()

    def install(self, after_import: Callable[[str, Callable[[Any], None]], None]) -> None:
        sys.addaudithook(self._audit)
        # These write from native code, which no audit event tells of.
        after_import("torch", self._guard_torch)
        after_import("safetensors", lambda module: self._guard(module, "serialize_file", 1, "filename"))

    def stop(self, reason: str) -> NoReturn:
        append_line(self.events, {"kind": "stopped", "reason": reason})
        wait_to_be_killed(self.keeper)

    def _guard_torch(self, torch: Any) -> None:
        self._guard(torch.serialization._open_zipfile_writer_file, "__init__", 1, "name")
        self._guard(torch.jit.RecursiveScriptModule, "save", 1, "f")

    def _guard(self, owner: Any, name: str, place: int, keyword: str) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def guarded(*arguments: Any, **named: Any) -> Any:
            file = arguments[place] if len(arguments) > place else named.get(keyword)
            if isinstance(file, (str, bytes, os.PathLike)):
                self._write(_located(file).resolve(), "overwrite")
            return original(*arguments, **named)

        setattr(owner, name, guarded)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            file, _, flags = arguments
            if flags & _WRITES and not isinstance(file, int):
                path = _located(file).resolve()
                # tempfile opens the folder, to make a new file in it. With O_EXCL, the call fails by itself.
                if not path.is_dir() and not (flags & os.O_EXCL and path.exists()):
                    verb = "overwrite" if flags & os.O_TRUNC else "append to" if flags & os.O_APPEND else "write to"
                    self._write(path, verb)
        elif event == "os.rename":
            source, target = (_located(*pair) for pair in zip(arguments[:2], arguments[2:]))  # noqa: B905 (Python 3.9)
            self._require_ours(source, "rename")
            self._write(target, "replace")
        elif event == "os.remove" or event == "shutil.rmtree":
            self._require_ours(_located(*arguments), "remove")
        elif event == "os.truncate" and not isinstance(arguments[0], int):
            self._require_ours(_located(arguments[0]).resolve(), "truncate")
        elif event == "os.mkdir":
            self._note_if_new(_located(arguments[0], arguments[2]))
        elif event in ("os.symlink", "os.link"):
            self._note_if_new(_located(arguments[1], arguments[-1]))

    def _write(self, path: Path, verb: str) -> None:
        self._require_ours(path, verb)
        self._note_if_new(path)

    def _note_if_new(self, path: Path) -> None:
        if not self._is_free(path) and not os.path.lexists(path):
            self._ours.add(path)
            append_line(self.made, str(path))

    def _is_free(self, path: Path) -> bool:
        """Whether it is allowed, or is known to have been made by this ranking or to lie in a folder that was."""
        places = {path, *path.parents}
        return "__pycache__" in path.parts or not (places.isdisjoint(self.allowed) and places.isdisjoint(self._ours))

    def _require_ours(self, path: Path, verb: str) -> None:
        if self._is_free(path) or not os.path.lexists(path):
            return
        self._ours.update(map(Path, lines_in(self.made)))  # by another process, or an earlier start
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            for entry in path.iterdir():
                self._require_ours(entry, verb)
            return
        # Another program's scratch file: ptxas writes one for each of Triton's kernels, and Triton removes it.
        if path.parent == Path(os.environ.get("TMPDIR") or "/tmp").resolve() and status.st_ctime > self.began:
            return
        holds_data = stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
        if holds_data and not self._is_free(path) and not (path.suffix == ".lock" and not status.st_size):
            argument = shlex.quote("script.may_write=" + ",".join(map(_as_a_value, [*self.may_write, str(path)])))
            self.stop(
                f"the script was about to {verb} {path}{_line()}, so it was stopped, and the file is as it was. "
                "A ranking starts the script several times and cuts it short, so move the script's earlier output "
                f"away, or give it another place to write to. If the file may be lost, add before `--`: {argument}"
            )


def _as_a_value(path: str) -> str:
    """Quoted where YAML would read a comma or a bracket in it."""
    return path if re.fullmatch(r"[\w./+-]+", path) else json.dumps(path, ensure_ascii=False)


def _located(file: Any, folder: int | None = None) -> Path:
    """The absolute path of a folder's entry, which may itself be a link. `folder` is a descriptor that it starts at."""
    start = Path.cwd() if folder is None or folder < 0 else Path(f"/dev/fd/{folder}")
    path = start / os.fsdecode(file)
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def _line() -> str:
    frames = [frame for frame in traceback.extract_stack() if not any(part in frame.filename for part in _LIBRARIES)]
    return f" (at {Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
