"""The ranks of one cell, which answer as one child does."""

import socket
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from attnbench.config.launch import Rank
from attnbench.measure.jobs import Failed, TrainingJob
from attnbench.sweep.processes import Child, first_with_news

# What a rank says when it is another one that has died.
_ECHOES = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "NCCL", "gloo")


class Team:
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

    def receive(self, meanwhile: Callable[[], None] = lambda: None) -> Any:
        """The first rank's message, once all have sent theirs. One failure ends them all, since the rest would wait."""
        answers: dict[Child, Any] = {}
        while waiting := [member for member in self.members if member not in answers]:
            member = first_with_news(waiting, meanwhile)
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
        return Failed(failure.status, f"on rank {rank}, {failure.reason}")

    def close(self) -> None:
        for member in self.members:
            member.close()
