"""What the stages of a run share."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from attnbench.config.schema import CellConfig
from attnbench.errors import InputError
from attnbench.processes.child import Launched
from attnbench.processes.forked import Forked, team_for
from attnbench.processes.messages import CellJob, Failed, Profiled, Timed, TrainingJob, Workplace
from attnbench.report.progress import Progress
from attnbench.results import store
from attnbench.results.record import Cell, Results
from attnbench.results.summary import summarise
from attnbench.runner.folder import RunFolder
from attnbench.runner.side_by_side import capacity


@dataclass
class RunState:
    results: Results
    folder: RunFolder
    workplace: Workplace
    progress: Progress
    started: float = field(default_factory=time.monotonic)
    restored: dict[str, float] = field(default_factory=dict)  # the cold seconds of cells whose code came from the cache
    failures: dict[str, Failed] = field(default_factory=dict)  # by the cells' ids
    _stage: tuple[str, float] | None = None

    @property
    def out_of_time(self) -> bool:
        budget = self.results.measure.budget
        return budget is not None and time.monotonic() - self.started > budget

    @property
    def capacity(self) -> int:
        return capacity(self.results.environment.device)

    def stage(self, title: str, total: int | None = None) -> None:
        self._count_time()
        self._stage = title, time.monotonic()
        self.progress.stage(title, total)

    def _count_time(self) -> None:
        if self._stage:
            (title, since), now = self._stage, time.monotonic()
            self.results.timeline[title] = round(self.results.timeline.get(title, 0) + now - since, 3)
            self._stage = title, now

    def start(self, job: CellJob, log: str | None = None) -> Launched:
        file, timeout = self.folder.logs / f"{log or job.id}.log", self.results.measure.timeout
        if isinstance(job, TrainingJob) and not job.rank and job.config.devices > 1:
            return team_for(job, file, timeout)
        return Forked(job, file, timeout, forgiving=len({source_of(cell.config) for cell in self.results.cells}) > 1)

    def fail(self, cell: Cell, failure: Failed, *, quietly: bool = False) -> None:
        self.failures[cell.id] = failure
        cell.status, cell.reason = failure.status, failure.reason
        if failure.status in ("crashed", "compile_failed"):
            cell.reason += f". See logs/{failure.log or f'{cell.id}.log'}"
        if not quietly:
            self.save()
            self.progress.finished(cell, failure.status)

    def keep(self, cell: Cell, timed: Timed, profiled: Profiled | Failed | None) -> None:
        trial, cell.compile = timed.trial, cell.compile or timed.compile
        if cell.compile and timed.compile:  # any start of a wave may have been the cold one
            cell.compile.seconds = max(cell.compile.seconds, timed.compile.seconds)
        if isinstance(profiled, Failed):
            cell.notes.append(f"{cell.config.attention_name} has no profile: {profiled.reason}")
        elif profiled:
            cell.kernels, cell.kernel_family, cell.profile = profiled.kernels, profiled.family, profiled.profile
            if cell.compile and cell.config.compile.cuda_graphs and cell.profile.launches:
                cell.compile.cuda_graphs = profiled.cuda_graphs
            trial.memory = trial.memory or profiled.memory
            cell.add_notes([profiled.note] if profiled.note else [])
        if cell.check and timed.against_as_is is not None:
            cell.check.against_as_is = timed.against_as_is
        cell.add_notes(timed.notes)
        cell.trials.append(trial)
        cell.status, cell.reason = "ok", None
        self.save()
        in_ms = f"{1000 / trial.it_per_s:.4g} ms a step"  # as a script's answer has it
        self.progress.finished(cell, in_ms if cell.config.script else f"{trial.it_per_s:.4g} it/s")

    def save(self) -> None:
        self._count_time()
        summarise(self.results)
        store.save(self.results, self.folder.path)


def source_of(config: CellConfig) -> str:
    """Equal for cells with the same model and data. Where a run has several, one that cannot be used costs its rows."""
    return config.smallest.model_dump_json(include={"model", "data"})


def require_a_usable_source(failures: Sequence[Failed | None]) -> None:
    errors = [failure.bad_input for failure in failures if failure and failure.bad_input]
    if errors and len(errors) == len(failures):
        raise InputError(errors[0].message, key=errors[0].key)
