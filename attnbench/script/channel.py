"""How attnbench's code inside a ranked script reaches the main process. It is quick to import."""

import json
import os
import socket
import time
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from attnbench.script.names import KEEPER, ORDERS


@dataclass(frozen=True)
class AsksForOrders:
    pass


@dataclass(frozen=True)
class SwitchedOff:
    name: str  # of a tracker, or a kind of upload


@dataclass(frozen=True)
class Stopped:
    """The run cannot go on."""

    reason: str


@cache
def _connection_of(process: int) -> Connection:
    """A forked process must not share its parent's."""
    with socket.socket(socket.AF_UNIX) as end:
        end.connect(json.loads(os.environ[ORDERS])["address"])
        return Connection(end.detach())


def send(message: object) -> None:
    try:
        _connection_of(os.getpid()).send(message)
    except OSError:  # the main process has gone
        wait_to_be_killed()


def receive() -> Any:
    try:
        return _connection_of(os.getpid()).recv()
    except (OSError, EOFError):
        wait_to_be_killed()


def wait_to_be_killed() -> NoReturn:
    """Exiting would run the script's handlers, and let a shell script go on to its next line."""
    try:
        while True:
            os.kill(int(os.environ[KEEPER]), 0)
            time.sleep(0.05)
    finally:
        os._exit(1)
