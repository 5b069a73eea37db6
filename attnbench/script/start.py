"""One start of a script that is being ranked, seen from the main process. Free of torch."""

import json
import os
import secrets
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self

import psutil

from attnbench.command_line import python_calling
from attnbench.config.schema import CellConfig
from attnbench.config.secrets import secrets_of
from attnbench.errors import InputError
from attnbench.protection.repeated_work import RepeatedWork
from attnbench.protection.rules import Rules
from attnbench.script import offline
from attnbench.script.channel import AsksForOrders, Stopped, SwitchedOff
from attnbench.script.keeper import End, Gone, Launch, MadeANamedFile, StartAgain, keep
from attnbench.script.messages import Event, Recorded, RoundOrders
from attnbench.script.names import ORDERS

_LAST_LINES = 12


class Start:
    """It records the script's calls, or with `orders` gives some cells a window each. Leaving it kills all."""

    def __init__(
        self, config: CellConfig, cache: Path, log: Path, rules: Rules | None, orders: RoundOrders | None = None
    ) -> None:
        """`cache` is kept from one start of this command to the next. Without `rules`, no file is protected."""
        script = config.script
        assert script
        self.log, self.orders = log, orders
        self.timed_out = self.made_a_named_file = False
        self.switched_off: list[str] = []
        self.repeated_work: list[RepeatedWork] = []
        self.start_again: StartAgain | None = None  # if the keeper has ended it, to start it under other rules
        self._training_began: float | None = None
        self._status: int | None = None
        self._log_start = log.stat().st_size if log.exists() else 0
        name = f"round-{orders.turns[0].round}" if orders else "recording"
        self.folder, seen = cache / name, rules.ours_as_seen if rules else cache
        shutil.rmtree(self.folder, ignore_errors=True)
        (scratch := self.folder / "scratch").mkdir(parents=True)
        self._door, self._inside = _door(), list[Connection]()
        task = {
            "task": "round" if orders else "record",
            "folder": str(seen / name),
            "scratch": str(seen / name / "scratch"),
            "address": os.fsdecode(self._door.getsockname()),
        }
        switches = offline.environment(scratch, os.environ | config.env)
        environment = config.env | {key: value.replace(str(cache), str(seen)) for key, value in switches.items()}
        environment |= {
            "PYTHONUNBUFFERED": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(seen / "inductor"),
            ORDERS: json.dumps(task),
        }
        self._keeper, theirs = Pipe()
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                python_calling(keep, theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # so that Ctrl-C reaches only us, and the script saves nothing on its way out
            )
        command, directory = script.filled(config.vars), Path(script.directory)
        self._keeper.send(
            Launch(command, directory, environment, log, secrets_of(config), rules, scratch, bool(orders))
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._keeper.closed:
            return
        with suppress(OSError):
            self._keeper.send(End(self._training_began))
        with suppress(EOFError, OSError):
            while True:
                self._note(self._keeper.recv())
        self._process.wait()
        while self._messages(0, with_the_keepers=False):
            pass
        if address := self._door.getsockname() if sys.platform != "linux" else None:
            Path(address).unlink(missing_ok=True)
        self._door.close()
        for end in (self._keeper, *self._inside):
            end.close()

    def open_gate(self) -> None:
        for connection in self._inside:
            with suppress(OSError):
                connection.send(None)

    def host_bytes(self) -> int:
        """What its processes hold now. Pages that they share count several times."""
        total = 0
        for process in psutil.Process(self._process.pid).children(recursive=True):
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def events(self, timeout: float) -> Iterator[Event]:
        """Yield what the script's processes say, until they have ended or are silent for `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while not self.timed_out:
            messages = self._messages(max(0, deadline - time.monotonic()))
            self.timed_out = not messages and time.monotonic() > deadline
            for message in messages:
                if isinstance(message, Stopped):
                    self.close()
                    raise InputError(message.reason, details=self.last_lines())
                if isinstance(message, Gone):
                    return
                if isinstance(message, Event):
                    yield message
                    deadline = time.monotonic() + timeout

    def _messages(self, timeout: float, *, with_the_keepers: bool = True) -> list[Any]:
        """The keeper's come only when the script's processes have none, since its last one ends the start."""
        keeper = [self._keeper] if with_the_keepers else []
        ready = wait([self._door, *self._inside, *keeper], timeout)
        if ready and ready == keeper:
            try:
                return [self._note(self._keeper.recv())]
            except (EOFError, OSError):
                raise InputError("the process that keeps the script has died", details=self.last_lines()) from None
        messages: list[Any] = []
        for connection in [each for each in self._inside if each in ready]:
            try:
                messages.append(self._note(connection.recv()))
                if isinstance(messages[-1], AsksForOrders):
                    connection.send(self.orders)
            except (EOFError, OSError):
                self._inside.remove(connection)
                connection.close()
                messages.append(None)
        if self._door in ready:
            self._let_in()
            messages.append(None)
        return messages

    def _note(self, message: object) -> object:
        if isinstance(message, SwitchedOff):
            self.switched_off.append(message.name)
        elif isinstance(message, MadeANamedFile):
            self.made_a_named_file = True
        elif isinstance(message, StartAgain):
            self.start_again = message
        elif isinstance(message, Recorded):
            self._training_began = message.training_began
        elif isinstance(message, Gone):
            self._status, self.repeated_work = message.status, message.repeated_work
        return message

    def _let_in(self) -> None:
        """Messages are pickled, so only this user's processes may send any."""
        with self._door.accept()[0] as end:
            if sys.platform == "linux":
                _, user, _ = struct.unpack("3I", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                if user != os.geteuid():
                    return
            self._inside.append(Connection(end.detach()))

    @property
    def failed(self) -> bool:
        return bool(self._status)

    def how_it_ended(self) -> str:
        assert self._status
        number = -self._status if self._status < 0 else self._status - 128  # as a shell reports a signal
        if number not in set(signal.Signals):
            return f"exited with status {self._status}"
        name = signal.Signals(number).name
        return f"was killed by {name}" + (
            " (the system does that when it is out of memory)" if name == "SIGKILL" else ""
        )

    def last_lines(self) -> list[str]:
        with self.log.open("rb") as output:
            size = self.log.stat().st_size  # less than at the start, if it has been trimmed
            output.seek(max(self._log_start if self._log_start <= size else 0, size - 16384))
            lines = output.read().decode(errors="replace").splitlines()
        return [line[:300] for line in lines if line.strip()][-_LAST_LINES:]


def _door() -> socket.socket:
    """Where the script's processes connect. On Linux it has no file, which a script could remove or a kill leave."""
    door, name = socket.socket(socket.AF_UNIX), f"attnbench-{secrets.token_hex(8)}"
    door.bind(f"\0{name}" if sys.platform == "linux" else str(Path(tempfile.gettempdir(), name)))
    door.listen(socket.SOMAXCONN)
    return door
