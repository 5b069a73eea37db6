"""One start of a script that is being ranked, seen from the main process. Free of torch."""

import getpass
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from attnbench.config.schema import CellConfig
from attnbench.errors import InputError
from attnbench.script.guard import append_line, lines_in
from attnbench.script.messages import EVENT, GATE, Event, RoundOrders, Stopped, environment_for
from attnbench.workers.logs import trim

_LAST_LINES = 12
_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "TORCH_EXTENSIONS_DIR"),
    *("TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "MPLCONFIGDIR", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"),
)


class MadeFiles:
    """The files and folders that a script has made while it was ranked, which later starts may change."""

    NAMES = (".files-made", ".files-last-seen")

    def __init__(self, run_folder: Path) -> None:
        self.log, self.last_seen = (run_folder / name for name in self.NAMES)

    def files(self) -> list[Path]:
        made = dict.fromkeys(map(Path, lines_in(self.log)))
        found = (file for path in made for file in (path, *sorted(path.rglob("*"))) if file.is_file())
        return list(dict.fromkeys(found))

    def could_collide(self) -> bool:
        """Whether two starts might write the same file. `tempfile` gives each a name of its own."""
        pattern = str(Path(tempfile.gettempdir()).resolve() / f"{tempfile.gettempprefix()}*")
        unique = {path for path in map(Path, lines_in(self.log)) if path.match(pattern)}
        return any(unique.isdisjoint((file, *file.parents)) for file in self.files())

    def forget_what_changed_since(self) -> None:
        """Before a resume. A real training may have written to the same places in between."""
        if not self.log.exists():
            return
        until = self.last_seen.stat().st_mtime_ns if self.last_seen.exists() else 0
        unchanged = [file for file in self.files() if file.stat().st_ctime_ns <= until]
        self.log.unlink()
        for file in unchanged:
            append_line(self.log, str(file))


class Start:
    """It records the script's calls, or with `orders` gives some cells a window each. Leaving it kills all."""

    def __init__(
        self, config: CellConfig, cache: Path, log: Path, made: MadeFiles, orders: RoundOrders | None = None
    ) -> None:
        """`cache` is kept from one start of this command to the next."""
        script = config.script
        assert script
        self.log, self.orders = log, orders
        self.folder = cache / (f"round-{orders.turns[0].round}" if orders else "recording")
        self.timed_out = False
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir(parents=True)
        if orders:
            (self.folder / "orders.json").write_text(orders.model_dump_json())
        inherited = config.env | {"PYTHONUNBUFFERED": "1", "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}
        caches = _caches(dict(os.environ) | config.env, Path(script.directory))
        task = {
            "task": "round" if orders else "record",
            "folder": str(self.folder),
            "made": str(made.log),
            "began": time.time(),
            "may_write": script.may_write,
            "caches": list(map(str, [made.log.parent, *caches])),
        }
        (environment := self.folder / "environment.json").write_text(json.dumps(environment_for(task, inherited)))
        keeper = [sys.executable, "-P", str(Path(__file__).with_name("keeper.py")), environment, made.last_seen]
        with log.open("ab") as output:
            self._log_start = output.tell()
            self._keeper = subprocess.Popen(
                [*map(str, keeper), *script.filled(config.vars)],
                cwd=script.directory,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that Ctrl-C reaches only us, and the script saves nothing on its way out
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        assert self._keeper.stdin
        self._keeper.stdin.close()
        self._keeper.wait()

    def open_gate(self) -> None:
        (self.folder / GATE).touch()

    def host_bytes(self) -> int:
        """What its processes hold now. Pages that they share count several times."""
        total = 0
        for process in psutil.Process(self._keeper.pid).children(recursive=True):
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def events(self, timeout: float) -> Iterator[Event]:
        """Yield what the script's processes say, until they have ended or are silent for `timeout` seconds."""
        seen, deadline = 0, time.monotonic() + timeout
        while not self.timed_out:
            trim(self.log)
            ended, lines = self._keeper.poll() is not None, lines_in(self.folder / "events")
            for event in map(EVENT.validate_python, lines[seen:]):
                if isinstance(event, Stopped):
                    raise InputError(event.reason, details=self.last_lines())
                yield event
                deadline = time.monotonic() + timeout
            if ended:
                return
            seen, self.timed_out = len(lines), time.monotonic() > deadline
            with suppress(subprocess.TimeoutExpired):
                self._keeper.wait(0.1)

    @property
    def failed(self) -> bool:
        return bool(self._keeper.returncode)

    def how_it_ended(self) -> str:
        status = self._keeper.returncode
        if status - 128 not in set(signal.Signals):
            return f"exited with status {status}"
        name = signal.Signals(status - 128).name
        return f"was killed by {name}" + (
            " (the system does that when it is out of memory)" if name == "SIGKILL" else ""
        )

    def last_lines(self) -> list[str]:
        with self.log.open("rb") as output:
            size = self.log.stat().st_size  # less than at the start, if it has been trimmed
            output.seek(max(self._log_start if self._log_start <= size else 0, size - 16384))
            lines = output.read().decode(errors="replace").splitlines()
        return [line[:300] for line in lines if line.strip()][-_LAST_LINES:]


def _caches(environment: dict[str, str], directory: Path) -> list[Path]:
    named = [Path(environment[name]) for name in _CACHE_VARIABLES if environment.get(name)]
    usual = [Path.home() / name for name in (".cache", ".triton", ".nv", ".config/matplotlib")]
    user = Path(tempfile.gettempdir(), getpass.getuser())
    temporary = [user / "flash_attention_cute_dsl_cache", user / "cutlass_python_cache"]
    caches = [path.resolve() for path in (*named, *usual, *temporary)]
    return [path for path in caches if not directory.is_relative_to(path)]  # a project that lies in one is no cache
