"""`fit` from the main process: each cell is checked as for a run, and then trained, one at a time."""

import json
import tempfile
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from attnbench.attention.catalog import BEST
from attnbench.config.experiment import Experiment
from attnbench.config.roles import settings_of_the_weights
from attnbench.errors import InputError
from attnbench.interrupts import interrupts_deferred
from attnbench.processes.forked import Forked
from attnbench.processes.launchers import Rank
from attnbench.processes.messages import CellJob, Failed, FitJob, Fitted, Task
from attnbench.report.progress import Progress
from attnbench.results import store
from attnbench.results.ranking import partition
from attnbench.results.record import Cell, Fit, Results
from attnbench.runner.folder import RunFolder
from attnbench.runner.machine import survey
from attnbench.runner.preparation import keep_compiled_code, prepare_cells
from attnbench.runner.run import find_peaks, opened_run
from attnbench.runner.side_by_side import answers
from attnbench.runner.state import RunState


def fit_experiment(
    experiment: Experiment,
    folder: RunFolder,
    progress: Progress,
    rank: Rank | None = None,
    before_training: Callable[[], None] = lambda: None,
) -> Results:
    """`rank` is given where a launcher has started one such process for each device. This is the first of them."""
    with opened_run(experiment, folder, progress, kind="fit") as (run, _):
        _try_starts(run)
        run.save()
        cells = run.results.cells
        _require_one_cell(len(cells), rank)
        if for_run := experiment.settings.measure.model_dump(exclude_defaults=True, exclude={"timeout", "cache"}):
            progress.note(f"Only `run` uses {', '.join(f'measure.{key}' for key in for_run)}.")
        for cell in cells:
            if cell.fit and cell.status in ("crashed", "timeout", "oom"):
                cell.status = "pending"  # its checkpoint is worth another try
        prepare_cells(run, [cell for cell in cells if cell.status == "pending" and not cell.check])
        keep_compiled_code(run)
        find_peaks(run)
        for cell in cells:
            if cell.status == "pending":
                before_training()
                _fit(run, cell, rank)
        folder.tidy(finished=all(cell.status == "ok" or not cell.fit for cell in cells))
    return store.without_secrets(run.results)


def require_fit(experiment: Experiment, rank: Rank | None) -> None:
    """Raise InputError for what only `run` can do."""
    for config in (cell.config for cell in experiment.early_cells):
        if config.script:
            raise experiment.located(InputError("a script trains by itself: use `attnbench exec`", key="script"))
        if not config.trains:
            error = InputError("fit trains a model, forward and backward", key="op" if config.op else "pass")
            raise experiment.located(error)
        if rank and (config.devices != rank.per_node or config.data.batch_size == "max"):
            message = f"{rank.launcher} starts {rank.per_node} on a node, and each needs a batch size that is a number"
            raise experiment.located(InputError(message, key="devices"))


def _try_starts(run: RunState) -> None:
    """End `fit` before any cell is checked if its weights do not fit, or its export cannot be made."""
    due = []
    for cell in run.results.cells:
        train = cell.config.train
        if cell.status == "pending" and not cell.check and (train.init or train.resume or train.export):
            due.append(cell)
    if due:
        run.stage("Loading the weights")
    alike = partition(due, lambda cell: json.dumps(settings_of_the_weights(cell.config)))
    by_first = {cells[0].id: cells for cells in alike.values()}
    jobs = [CellJob(Task.WEIGHTS, run.workplace, first, cells[0].config.smallest) for first, cells in by_first.items()]
    for job, notes in answers(jobs, run.capacity, lambda job, _: run.start(job, "weights")):
        for cell in by_first[job.id]:
            cell.add_notes(() if isinstance(notes, Failed) else notes)
    for note in dict.fromkeys(note for cell in due for note in cell.notes):
        run.progress.note(note)


def _require_one_cell(count: int, rank: Rank | None) -> None:
    if rank and count > 1:
        raise InputError(f"under {rank.launcher}, fit trains one cell, and this config has {count}. Fix the swept keys")


def cell_folder(folder: RunFolder, cell_id: str, cells: int) -> Path:
    return folder.path.resolve() / ("training" if cells == 1 else f"training/{cell_id}")


def _fit(run: RunState, cell: Cell, rank: Rank | None) -> None:
    total = cell.config.train.steps
    run.stage("Training", total)
    folder = cell_folder(run.folder, cell.id, len(run.results.cells))
    job = FitJob(Task.FIT, run.workplace, cell.id, cell.sized_config, rank, folder)
    interrupted = False
    with closing(run.start(job)) as child:
        while True:
            try:
                answer = child.receive()
                if isinstance(answer, Failed | Fitted):
                    break
                _record_progress(run, cell, answer)
            except KeyboardInterrupt:
                if interrupted:
                    raise
                interrupted = True
                run.progress.note("Writing a checkpoint. Interrupt again to stop without it.")
                child.release()
    if isinstance(answer, Fitted):
        cell.fit = answer.fit
        cell.add_notes(answer.notes)
        if answer.fit.steps >= total:
            cell.status, cell.reason, cell.trials = "ok", None, [answer.trial]
        run.save()
    elif not interrupted:
        run.fail(cell, answer)
    if interrupted:
        raise KeyboardInterrupt


@interrupts_deferred()  # inside pydantic, an interrupt would become an error and cost the checkpoint
def _record_progress(run: RunState, cell: Cell, fit: Fit) -> None:
    cell.fit, cell.reason = fit, f"{fit.steps} of {cell.config.train.steps} steps. Run again with the same --out"
    run.save()
    run.progress.reached(cell, fit.steps, f"loss {fit.curve[-1].loss:.4f}" if fit.curve else "")


def follow(experiment: Experiment, folder: RunFolder, rank: Rank) -> Failed | None:
    """What a launcher's other processes do: train, and leave the check and the record to the first."""
    found = survey(experiment)
    _require_one_cell(len(found.plan.cells), rank)
    (cell,) = found.plan.cells
    config = cell.config
    if config.attention == BEST:  # the rest of the stored config has no secrets in it
        config = store.load(folder.path).cells[0].model_copy(update={"config": config}).sized_config
    with tempfile.TemporaryDirectory() as scratch:
        job = FitJob(Task.FIT, found.workplace(Path(scratch)), cell.id, config, rank, cell_folder(folder, cell.id, 1))
        with Forked(job, Path(scratch) / "log", None) as child:
            while True:
                try:
                    if isinstance(answer := child.receive(), Failed | Fitted):
                        return answer if isinstance(answer, Failed) else None
                except KeyboardInterrupt:
                    child.release()
