"""Launches a job of attnbench's own, in a process that is forked from a server."""

import os
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from attnbench.command_line import python_calling
from attnbench.config.secrets import secrets_of
from attnbench.errors import InputError
from attnbench.processes import server
from attnbench.processes.child import Child, Team
from attnbench.processes.launchers import Rank
from attnbench.processes.messages import BadInput, CellJob, Failed, Imports, Job, Task, TrainingJob
from attnbench.redaction import ambient_secrets, redact_message
from attnbench.versions import require_recent

_IMPORT_SECONDS = 60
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


def _imports_for(job: Job) -> tuple[Imports, Imports]:
    """Those that it needs, and those that the jobs after it will."""
    if job.task == Task.PROBE:
        return Imports.TORCH, Imports.COMPILER
    if not (isinstance(job, CellJob) and job.task.is_for_a_model):
        return Imports.COMPILER, Imports.COMPILER
    if job.task.trains or job.config.is_intercepted:  # such a model needs Lightning or transformers to be built
        return Imports.LIGHTNING, Imports.LIGHTNING
    return Imports.COMPILER, Imports.LIGHTNING if job.task == Task.PREPARE else Imports.COMPILER


class Forked(Child):
    def __init__(self, job: Job, log: Path, timeout: float | None, *, forgiving: bool = False) -> None:
        """Bad input raises InputError. With `forgiving`, it is a failure of this job alone."""
        self.job, self.forgiving = job, forgiving
        if job.task.is_for_a_model:
            require_recent("lightning", "a run without a script")
        self.server = _server_for(job.config.env if isinstance(job, CellJob) else {})
        (worker, their_worker), (keeper, their_keeper) = Pipe(), Pipe()
        with their_worker, their_keeper:
            secrets = secrets_of(job.config) if isinstance(job, CellJob) else list(ambient_secrets())
            super().__init__(keeper, log, secrets, timeout)
            if self._deadline:  # the server may have to import first. The keeper's first message restarts the clock
                self._deadline += _IMPORT_SECONDS
            with suppress(ConnectionError):
                socket.send_fds(
                    self.server.control, [bytes(_imports_for(job))], [their_worker.fileno(), their_keeper.fileno()]
                )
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


def team_for(job: TrainingJob, log: Path, timeout: float | None) -> Team:
    count = job.config.devices
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    ranks = [Rank(index, count, index, count, port) for index in range(count)]
    return Team(Forked(replace(job, rank=rank), log, timeout) for rank in ranks)
