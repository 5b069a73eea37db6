"""Launches a job of attnbench's own, in a process that is forked from a server."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

from attnbench.command_line import python_calling
from attnbench.config.secrets import secrets_of
from attnbench.errors import InputError
from attnbench.processes import server
from attnbench.processes.child import Child, first_with_news
from attnbench.processes.launchers import Rank
from attnbench.processes.messages import BadInput, CellJob, Failed, Job, TrainingJob
from attnbench.redaction import ambient_secrets, redact_message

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
                python_calling(server.serve, theirs.fileno()),
                env=_DEFAULTS | dict(os.environ) | dict(env),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self.output,
                stderr=self.output,
                start_new_session=True,
            )

    def last_line(self) -> str:
        self.output.seek(0)
        return redact_message(self.output.read().decode(errors="replace")).strip().rpartition("\n")[2].strip()[:200]


_servers: dict[tuple[tuple[str, str], ...], _Server] = {}


def _server_for(env: Mapping[str, str]) -> _Server:
    key = tuple(sorted(env.items()))
    if key not in _servers or _servers[key].process.poll() is not None:
        _servers[key] = _Server(env)
    return _servers[key]


class Forked(Child):
    def __init__(self, job: Job, log: Path, timeout: float | None, *, forgiving: bool = False) -> None:
        """Bad input raises InputError. With `forgiving`, it is a failure of this job alone."""
        self.job, self.forgiving = job, forgiving
        self.server = _server_for(job.config.env if isinstance(job, CellJob) else {})
        (worker, their_worker), (keeper, their_keeper) = Pipe(), Pipe()
        with their_worker, their_keeper:
            secrets = secrets_of(job.config) if isinstance(job, CellJob) else list(ambient_secrets())
            super().__init__(keeper, log, secrets, timeout)
            with suppress(ConnectionError):
                socket.send_fds(self.server.control, [b"j"], [their_worker.fileno(), their_keeper.fileno()])
                worker.send((job, Path.cwd()))
        self._inside.append(worker)

    def _take(self, message: Any, sender: Connection) -> None:
        if sender is not self._keeper:
            self._is_running = True  # a quick worker's answer is read before its keeper's first message
        if isinstance(message, BadInput):
            error = InputError(message.message, key=message.key)
            if not self.forgiving:
                raise error
            message = Failed("unsupported", str(error), bad_input=message)
        super()._take(message, sender)

    def _keeper_has_died(self) -> InputError:
        if self._is_running:
            return super()._keeper_has_died()
        with suppress(subprocess.TimeoutExpired):
            self.server.process.wait(5)
        return InputError(f"torch or Lightning does not load: {self.server.last_line()}")


def ask(job: Job, log: Path, expected: type[Answer], timeout: float | None = None) -> Answer | Failed:
    with Forked(job, log, timeout) as child:
        answer = child.receive()
    assert isinstance(answer, expected | Failed)
    return answer


class Team:
    """The ranks of one cell, which answer as one child does."""

    def __init__(self, job: TrainingJob, log: Path, timeout: float | None) -> None:
        count = job.config.devices
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        ranks = [Rank(index, count, index, count, port) for index in range(count)]
        self.members = [Forked(replace(job, rank=rank), log, timeout) for rank in ranks]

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
        answers: dict[Forked, Any] = {}
        while waiting := [member for member in self.members if member not in answers]:
            member = first_with_news(waiting)
            answers[member] = member.receive()
            if isinstance(answers[member], Failed):
                return self._first_cause(answers)
        return answers[self.members[0]]

    def _first_cause(self, answers: dict[Forked, Any]) -> Failed:
        time.sleep(0.5)
        answers |= {member: member.receive() for member in self.members if member not in answers and member.has_news()}
        self.close()
        failures = [(self.members.index(member), said) for member, said in answers.items() if isinstance(said, Failed)]
        rank, failure = min(failures, key=lambda each: each[1].lost_another_rank)
        return replace(failure, rank=rank)

    def close(self) -> None:
        for member in self.members:
            member.close()
