"""What the stages of a run share."""

import time
from dataclasses import dataclass, field

from attnbench.report.progress import Progress
from attnbench.results import store
from attnbench.results.record import Cell, Results, Trial
from attnbench.results.summary import summarise
from attnbench.runner.folder import RunFolder
from attnbench.workers.child import Child, Team
from attnbench.workers.messages import CellJob, Failed, Job, Profiled, TrainingJob, Workplace


@dataclass
class RunState:
    results: Results
    folder: RunFolder
    workplace: Workplace
    progress: Progress
    started: float = field(default_factory=time.monotonic)

    @property
    def out_of_time(self) -> bool:
        budget = self.results.measure.budget
        return budget is not None and time.monotonic() - self.started > budget

    def start(self, job: Job, log: str | None = None) -> Child | Team:
        assert isinstance(job, CellJob)
        file, timeout = self.folder.logs / f"{log or job.id}.log", self.results.measure.timeout
        if isinstance(job, TrainingJob) and not job.rank and job.config.devices > 1:
            return Team(job, file, timeout)
        return Child(job, file, timeout)

    def fail(self, cell: Cell, failure: Failed, log: str | None = None) -> None:
        cell.status, cell.reason = failure.status, failure.reason
        if failure.status in ("crashed", "compile_failed"):
            cell.reason += f". See logs/{log or f'{cell.id}.log'}"
        self.save()
        self.progress.finished(cell, failure.status)

    def keep(self, cell: Cell, trial: Trial, profiled: Profiled | Failed | None) -> None:
        if isinstance(profiled, Failed):
            cell.notes.append(f"{cell.config.attention} has no profile: {profiled.reason}")
        elif profiled:
            cell.kernels, cell.kernel_family, cell.profile = profiled.kernels, profiled.family, profiled.profile
            if cell.compile and cell.config.compile.cuda_graphs and cell.profile.launches:
                cell.compile.cuda_graphs = profiled.cuda_graphs
            trial.memory = trial.memory or profiled.memory
            cell.add_notes([profiled.note] if profiled.note else [])
        cell.trials.append(trial)
        cell.status, cell.reason = "ok", None
        self.save()
        self.progress.finished(cell, f"{trial.it_per_s:.4g} it/s")

    def save(self) -> None:
        summarise(self.results)
        store.save(self.results, self.folder.path)


def may_be_crowding(failure: Failed) -> bool:
    """Whether its neighbours' memory could be to blame. `oom` is only said of a cell that failed alone."""
    return failure.status == "oom" or failure.killed
