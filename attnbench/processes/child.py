"""Child processes, seen from the main one. A crash or a hang comes back as a Failed message."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from attnbench import host
from attnbench.config.secrets import secrets_of
from attnbench.errors import InputError
from attnbench.processes import server
from attnbench.processes.launchers import Rank
from attnbench.processes.messages import BadInput, CellJob, Envelope, Failed, Job, TrainingJob
from attnbench.redaction import ambient_secrets, redact_message
from attnbench.results.record import Device

Answer = TypeVar("Answer")

_DEFAULTS = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # asking CUDA itself for a GPU would spoil the server for forking
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # cells compile side by side, and no pool may start up during a trial
    "TOKENIZERS_PARALLELISM": "false",
}


class _Server:
    def __init__(self, env: Mapping[str, str]) -> None:
        self.control, theirs = socket.socketpair()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115 (lives as long as the server)
        with theirs:
            # In a session of its own, so that Ctrl-C reaches only us. It ends when `control` closes.
            self.process = subprocess.Popen(
                server.command("serve", theirs.fileno()),
                env=_DEFAULTS | dict(os.environ) | dict(env),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=self.output,
                start_new_session=True,
            )

    def last_words(self) -> str:
        self.output.seek(0)
        return _last_line(redact_message(self.output.read().decode(errors="replace")))


_servers: dict[tuple[tuple[str, str], ...], _Server] = {}


def _server_for(env: Mapping[str, str]) -> _Server:
    key = tuple(sorted(env.items()))
    if key not in _servers or _servers[key].process.poll() is not None:
        _servers[key] = _Server(env)
    return _servers[key]


class Child:
    """One job. `receive` gives its messages; the last is None for success, or Failed."""

    def __init__(self, job: Job, log: Path, timeout: float | None, *, forgiving: bool = False) -> None:
        """Bad input raises InputError. With `forgiving`, it is a failure of this job alone."""
        self.job, self.log, self.timeout, self.forgiving = job, log, timeout, forgiving
        self.server = _server_for(job.config.env if isinstance(job, CellJob) else {})
        try:
            log.touch()  # here, since the process that writes it has no way to complain
        except OSError as error:
            raise InputError(f"cannot write {log}: {error.strerror}") from error
        secrets = secrets_of(job.config) if isinstance(job, CellJob) else ambient_secrets()
        (self._data, their_data), (self._life, their_life) = Pipe(), Pipe()
        with their_data, their_life, contextlib.suppress(ConnectionError):
            socket.send_fds(self.server.control, [b"j"], [their_data.fileno(), their_life.fileno()])
            self._life.send((log.absolute(), secrets))
            self._data.send(Envelope(job, Path.cwd()))
        self._running = False
        self.deadline: float | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def release(self) -> None:
        """Let it pass its gate. The wait there was not its fault, so its time starts anew."""
        self.restart_clock()
        with contextlib.suppress(ConnectionError):
            self._data.send(None)

    def restart_clock(self) -> None:
        self.deadline = time.monotonic() + self.timeout if self.timeout else None

    @property
    def pipes(self) -> list[Any]:
        return [self._data, self._life]

    def has_news(self) -> bool:
        if not self._running and self._life.poll():
            try:
                self._life.recv()
            except (EOFError, ConnectionError):
                self.server.process.wait()
                raise InputError(f"torch or Lightning does not load: {self.server.last_words()}") from None
            self._running = True
            self.restart_clock()
        late = self.deadline is not None and time.monotonic() > self.deadline
        return self._running and (late or self._data.poll() or self._life.poll())

    def receive(self) -> Any:
        first_with_news([self])
        ended = self._life.poll()
        if self._data.poll():
            try:
                message = self._data.recv()
            except (EOFError, OSError):
                ended = True
            else:
                if isinstance(message, BadInput):
                    error = InputError(message.message, key=message.key)
                    if not self.forgiving:
                        raise error
                    return Failed("unsupported", str(error), bad_input=message)
                return message
        if not ended:
            return Failed("timeout", f"no answer within {self.timeout:g} s. If it is only slow, raise measure.timeout")
        self._life.poll(5)
        return self._death(self.close())

    def _death(self, code: int | None) -> Failed:
        how = f"exited with status {code}"
        if code is not None and code < 0:
            how = f"was killed by {signal.Signals(-code).name}"
            how += " (the system does that when it is out of memory)" if code == -signal.SIGKILL else ""
        with contextlib.suppress(OSError):
            said = _last_line(self.log.read_text(errors="replace").partition("Fatal Python error")[0])
            how += f", after printing: {said}" if said else ""
        return Failed("crashed", f"the process {how}", killed=code == -signal.SIGKILL)

    def close(self) -> int | None:
        """Kill it and all that it started, wait until it is gone, and return its exit status."""
        code = None
        if self._running and not self._life.closed:
            with contextlib.suppress(OSError):
                self._life.send(None)
            with contextlib.suppress(EOFError, OSError):
                code = self._life.recv() if self._life.poll(60) else None
        self._life.close()
        self._data.close()
        return code


class Watched(Protocol):
    @property
    def pipes(self) -> list[Any]: ...

    def has_news(self) -> bool: ...


AnyWatched = TypeVar("AnyWatched", bound=Watched)


def first_with_news(children: Iterable[AnyWatched]) -> AnyWatched:
    children = list(children)
    while not (found := next((child for child in children if child.has_news()), None)):
        wait([pipe for child in children for pipe in child.pipes], timeout=0.1)
    return found


def ask(job: Job, log: Path, expected: type[Answer], timeout: float | None = None) -> Answer | Failed:
    with Child(job, log, timeout) as child:
        answer = child.receive()
    assert isinstance(answer, expected | Failed)
    return answer


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()[:200]


# What a rank says when it is another one that has died.
_ECHOES = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "NCCL", "gloo")


class Team:
    """The ranks of one cell, which answer as one child does."""

    def __init__(self, job: TrainingJob, log: Path, timeout: float | None) -> None:
        count = job.config.devices
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        ranks = [Rank(index, count, index, count, port) for index in range(count)]
        self.job, self.members = job, [Child(replace(job, rank=rank), log, timeout) for rank in ranks]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def pipes(self) -> list[Any]:
        return [pipe for member in self.members for pipe in member.pipes]

    def has_news(self) -> bool:
        return any(member.has_news() for member in self.members)

    def release(self) -> None:
        for member in self.members:
            member.release()

    def restart_clock(self) -> None:
        for member in self.members:
            member.restart_clock()

    def receive(self) -> Any:
        """The first rank's message, once all have sent theirs. One failure ends them all, since the rest would wait."""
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
        rank, failure = min(failures, key=lambda each: any(echo in each[1].reason for echo in _ECHOES))
        return replace(failure, reason=f"on rank {rank}, {failure.reason}")

    def close(self) -> None:
        for member in self.members:
            member.close()


_HOST_BYTES_OF_A_JOB = 3 << 30


def room_in_memory() -> int:
    """How many jobs the host's memory holds."""
    return max(1, host.available_bytes() // _HOST_BYTES_OF_A_JOB)


def capacity(device: Device) -> int:
    """How many jobs the cores, the host's memory and the card allow at once."""
    return 1 if device.exclusive else min(host.cores(), room_in_memory())


def answers(jobs: Iterable[Job], start: Callable[[Job], Child | Team], width: int) -> Iterator[tuple[Any, Any]]:
    """Run jobs side by side, and yield each with its one answer as it finishes."""
    waiting = list(jobs)
    running: list[Child | Team] = []
    try:
        while waiting or running:
            while waiting and len(running) < width:
                running.append(start(waiting.pop(0)))
            child = first_with_news(running)
            answer = child.receive()
            child.close()
            running.remove(child)
            yield child.job, answer
    finally:
        for child in running:
            child.close()
