"""A child process, seen from the main one. Its crash or its hang comes back as a `Failed` message."""

import signal
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self, TypeVar

from attnbench.errors import InputError
from attnbench.interrupts import interrupts_deferred
from attnbench.processes.keeper import Gone, Log, Running
from attnbench.processes.messages import Failed

_LAST_LINES = 12
_SIGNAL_IN_A_SHELLS_STATUS = 128


class Child:
    """`receive` gives its messages. The last is its answer, or `Failed`."""

    subject = "the process"  # in a failure's reason

    def __init__(self, keeper: Connection, log: Path, secrets: list[str], timeout: float | None) -> None:
        """It fails once it has been silent for `timeout` seconds."""
        self.log, self.timeout = log, timeout
        self._keeper, self._inside = keeper, list[Connection]()
        self._news = deque[Any]()
        self._deadline: float | None = None
        self._is_running = False
        self._end: Failed | None = None  # once it is gone
        try:
            log.touch()  # here, since the process that writes it has no way to complain
        except OSError as error:
            raise InputError(f"cannot write {log}: {error.strerror}") from error
        self._log_start = log.stat().st_size
        with suppress(ConnectionError):
            keeper.send(Log(log.absolute(), secrets))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def pipes(self) -> list[Any]:
        return [*self._inside, self._keeper]

    def has_news(self) -> bool:
        while not self._news and self._read_one():
            pass
        return bool(self._news or self._end) or (self._deadline is not None and time.monotonic() > self._deadline)

    def receive(self) -> Any:
        first_with_news([self])
        if self._news or self._end:
            return self._news.popleft() if self._news else self._end
        return Failed(
            "timeout", f"no answer within {self.timeout:g} s", advice="If it is only slow, raise measure.timeout"
        )

    def release(self) -> None:
        """Let it pass its gate. The wait there was not its fault, so its time starts anew."""
        self._restart_clock()
        for connection in self._inside:
            with suppress(OSError):
                connection.send(None)

    def close(self, last_message: object = None) -> None:
        """Kill it and all that it started, and wait until they are gone."""
        if self._keeper.closed:
            return
        if self._is_running:
            with suppress(OSError):
                self._keeper.send(last_message)
            with suppress(EOFError, OSError):
                while self._is_running:
                    self._take(self._keeper.recv(), self._keeper)
        for end in (self._keeper, *self._inside):
            end.close()

    def last_lines(self) -> list[str]:
        with self.log.open("rb") as output:
            size = self.log.stat().st_size  # less than at the start, if it has been trimmed
            output.seek(max(self._log_start if self._log_start <= size else 0, size - 16384))
            text = output.read().decode(errors="replace").partition("Fatal Python error")[0]
        return [line[:300] for line in text.splitlines() if line.strip()][-_LAST_LINES:]

    def _restart_clock(self) -> None:
        self._deadline = time.monotonic() + self.timeout if self.timeout else None

    def _read_one(self) -> bool:
        """The keeper comes last, since what the child said before it died must not be lost."""
        keeper = [] if self._end else [self._keeper]
        connection = next((each for each in (*self._inside, *keeper) if each.poll()), None)
        if connection is None:
            return False
        self._read_from(connection)
        return True

    @interrupts_deferred()  # half a message would garble those that follow, such as a checkpoint's
    def _read_from(self, connection: Connection) -> None:
        try:
            message = connection.recv()
        except (EOFError, OSError):
            if connection is self._keeper:
                raise self._keeper_has_died() from None
            self._inside.remove(connection)
            connection.close()
        else:
            self._restart_clock()
            self._take(message, connection)

    def _take(self, message: Any, sender: Connection) -> None:
        if isinstance(message, Running):
            self._is_running = True
        elif isinstance(message, Gone):
            self._is_running = False
            self._end = self._death(message.status)
        else:
            self._news.append(message)

    def _keeper_has_died(self) -> InputError:
        return InputError(f"attnbench's keeper of {self.subject} has died. See {self.log}")

    def _death(self, status: int | None) -> Failed:
        number = -(status or 0) if (status or 0) < 0 else (status or 0) - _SIGNAL_IN_A_SHELLS_STATUS
        how = "was ended from outside" if status is None else f"exited with status {status}"
        if number in set(signal.Signals):
            how = f"was killed by {signal.Signals(number).name}"
            how += " (the system does that when it is out of memory)" if number == signal.SIGKILL else ""
        said = f", after printing: {lines[-1].strip()[:200]}" if (lines := self.last_lines()) else ""
        return Failed("crashed", f"{self.subject} {how}{said}", in_doubt=number == signal.SIGKILL)


class Team:
    """The ranks of one cell, which answer as one child does."""

    def __init__(self, members: Iterable[Child]) -> None:
        self.members = list(members)

    @property
    def pipes(self) -> list[Any]:
        return [pipe for member in self.members for pipe in member.pipes]

    def has_news(self) -> bool:
        return any(member.has_news() for member in self.members)

    def release(self) -> None:
        for member in self.members:
            member.release()

    def receive(self) -> Any:
        """Return the first rank's message, once all have sent theirs. One failure ends all, or the rest would wait."""
        answers: dict[Child, Any] = {}
        while waiting := [member for member in self.members if member not in answers]:
            member = first_with_news(waiting)
            answers[member] = member.receive()
            if isinstance(answers[member], Failed):
                return self._first_cause(answers)
        return answers[self.members[0]]

    def _first_cause(self, answers: dict[Child, Any]) -> Failed:
        time.sleep(0.5)
        answers |= {member: member.receive() for member in self.members if member not in answers and member.has_news()}
        self.close()
        failures = [(self.members.index(member), said) for member, said in answers.items() if isinstance(said, Failed)]
        rank, failure = min(failures, key=lambda each: each[1].lost_another_rank)
        return replace(failure, rank=rank)

    def close(self) -> None:
        for member in self.members:
            member.close()


Launched = Child | Team
AnyLaunched = TypeVar("AnyLaunched", bound=Launched)


def first_with_news(children: Iterable[AnyLaunched]) -> AnyLaunched:
    children = list(children)
    while not (found := next((child for child in children if child.has_news()), None)):
        wait([pipe for child in children for pipe in child.pipes], timeout=0.1)
    return found
