"""Launches one start of a script, and hears from its processes. This runs in the main process, without torch."""

import json
import os
import secrets
import select
import shutil
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from attnbench.command_line import python_calling
from attnbench.config.secrets import secrets_of
from attnbench.errors import InputError
from attnbench.processes.child import Child
from attnbench.processes.keeper import Gone
from attnbench.processes.messages import Began, ChangingSizes, Ended, Failed, Recorded, ScriptOrders
from attnbench.protection.repeated_work import RepeatedWork
from attnbench.protection.rules import Rules, StartAgainError
from attnbench.results.record import InputSize
from attnbench.script import offline
from attnbench.script.channel import AsksForOrders, Stopped, SwitchedOff
from attnbench.script.command import Command, FirstSteps, HeldUp, MadeANamedFile, keep
from attnbench.script.names import INDUCTOR, ORDERS


class Start(Child):
    """It records the script's calls, or gives some cells a window each. Its attributes say what else it has shown."""

    subject = "the script"

    def __init__(
        self,
        orders: ScriptOrders,
        folder: Path,
        log: Path,
        rules: Rules | None,
        timeout: float,
        when_closed: Callable[["Start"], None] = lambda start: None,
    ) -> None:
        """The starts of one command have their folders side by side. Without `rules`, no file is protected."""
        self.orders, self.folder, self._when_closed = orders, folder, when_closed
        self.began: list[str] = []  # the cells that it has switched to
        self.has_imported_torch = self.has_ended_well = self.made_a_named_file = self._has_failed = False
        self.steps = self.backward_passes = 0  # if it has ended by itself
        self.switched_off: list[str] = []
        self.repeated_work: list[RepeatedWork] = []
        self.start_again: StartAgainError | None = None  # if its keeper has ended it, to start it under other rules
        self._first_steps: FirstSteps | None = None
        self.was_held_up = False  # in those steps, by the watch on its files
        self._is_beside_others = orders.ahead is not None
        self.changing_sizes: set[InputSize] = set()
        self._door = _door()
        keeper, theirs = Pipe()
        super().__init__(keeper, log, secrets_of(orders.config), timeout)
        keeper.send(self._command(rules))
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                python_calling(keep, theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that Ctrl-C reaches only us, and the script saves nothing on its way out
            )
        self._is_running = True

    def _command(self, rules: Rules | None) -> Command:
        config, cache = self.orders.config, self.folder.parent
        assert config.script
        shutil.rmtree(self.folder, ignore_errors=True)
        (scratch := self.folder / "scratch").mkdir(parents=True)
        ours = offline.environment(scratch, os.environ | config.env) | {
            "PYTHONUNBUFFERED": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(cache / INDUCTOR),
        }
        seen = rules.ours_as_seen if rules else cache
        environment = config.env | {name: value.replace(str(cache), str(seen)) for name, value in ours.items()}
        address = os.fsdecode(self._door.getsockname())
        environment[ORDERS] = json.dumps({"task": "rank", "folder": str(seen / self.folder.name), "address": address})
        words, directory = config.script.filled(config.vars), Path(config.script.directory)
        return Command(words, directory, environment, rules, scratch, is_timed=bool(self.orders.turns))

    @property
    def pipes(self) -> list[Any]:
        return [self._door, *super().pipes]

    def release(self) -> None:
        self._is_beside_others = False  # they sleep from now on
        super().release()

    def close(self, last_message: object = None) -> None:
        if self._keeper.closed:
            return
        with suppress(InputError):
            while self._read_one():  # it may have switched something off in its last moment
                pass
        super().close(self._first_steps)
        self._process.wait()
        if sys.platform != "linux":
            Path(self._door.getsockname()).unlink(missing_ok=True)
        self._door.close()
        for turn in self.orders.turns:
            if turn.trace and (trace := self.folder / turn.trace.name).exists():
                turn.trace.parent.mkdir(exist_ok=True)
                trace.replace(turn.trace)
        self._when_closed(self)

    def host_bytes(self) -> int:
        """What its processes hold now. Pages that they share count several times."""
        total = 0
        with suppress(psutil.Error):
            for process in psutil.Process(self._process.pid).children(recursive=True):
                total += process.memory_info().rss
        return total

    def receive(self) -> Any:
        message = super().receive()
        if not isinstance(message, Stopped):
            return message
        if self.orders.ahead is not None:  # the guard takes another start's new file for one of the user's
            return Failed("crashed", message.reason)
        self.close()
        raise InputError(message.reason, details=self.last_lines())

    def wait_for_changing_sizes(self, seconds: float) -> None:
        """The wait also ends when the script has looked far enough, or has ended."""
        deadline = time.monotonic() + seconds
        while not self.has_news() and not self.changing_sizes and (left := deadline - time.monotonic()) > 0:
            wait(self.pipes, timeout=left)

    def _read_one(self) -> bool:
        if not select.select([self._door], [], [], 0)[0]:
            return super()._read_one()
        with self._door.accept()[0] as end:
            if _is_this_users(end):
                self._inside.append(Connection(end.detach()))
        return True

    def _take(self, message: Any, sender: Connection) -> None:
        match message:
            case AsksForOrders():
                self.has_imported_torch = True
                with suppress(OSError):
                    sender.send(self.orders)
            case Began():
                self.began.append(message.id)
            case Ended():
                self.steps = max(self.steps, message.steps)
                self.backward_passes = max(self.backward_passes, message.backward_passes)
            case SwitchedOff():
                self.switched_off.append(message.name)
            case RepeatedWork():
                self.repeated_work.append(message)
            case ChangingSizes():
                self.changing_sizes |= message.sizes
            case HeldUp():
                self.was_held_up = True
            case StartAgainError():
                self.start_again = message
            case MadeANamedFile():
                self.made_a_named_file = True
                if self._is_beside_others:
                    self._news.append(Failed("crashed", "it made a file, which the others would find"))
            case _:
                if isinstance(message, Recorded):
                    self._first_steps = FirstSteps(message.training_began, message.timed)
                if isinstance(message, Gone):
                    self.has_ended_well = message.status == 0 and not self._has_failed
                self._has_failed |= isinstance(message, Failed)
                super()._take(message, sender)


def _door() -> socket.socket:
    """Make the socket that the script's processes connect to. On Linux it has no file, which a kill could leave."""
    door, name = socket.socket(socket.AF_UNIX), f"attnbench-{secrets.token_hex(8)}"
    door.bind(f"\0{name}" if sys.platform == "linux" else str(Path(tempfile.gettempdir(), name)))
    door.listen(socket.SOMAXCONN)
    return door


def _is_this_users(end: socket.socket) -> bool:
    """Messages are pickled, so nobody else may send any. On macOS the temporary folder is the user's own."""
    if sys.platform != "linux":
        return True
    _, user, _ = struct.unpack("3I", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())
