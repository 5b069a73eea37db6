"""A run from start to end: survey the machine, read the data, prepare, time in rounds."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from attnbench.attention.catalog import AS_IS
from attnbench.config.expand import PlannedCell, as_is_rows
from attnbench.config.experiment import Experiment
from attnbench.config.schema import FIT_KEYS
from attnbench.errors import InputError
from attnbench.nvml import Gpu
from attnbench.processes.forked import Forked
from attnbench.processes.messages import CellJob, Failed, Task
from attnbench.report.progress import Progress
from attnbench.results.ranking import is_finished, next_round, partition
from attnbench.results.record import Cell, Peak, Results, RunKind, Shard, peak_key
from attnbench.results.statistics import next_look
from attnbench.results.store import without_secrets
from attnbench.runner.folder import RunFolder, new_results
from attnbench.runner.gpu_lock import locked
from attnbench.runner.launcher import Launcher, ModelLauncher
from attnbench.runner.machine import survey
from attnbench.runner.preparation import keep_compiled_code, prepare_cells
from attnbench.runner.schedule import Scheduler
from attnbench.runner.scripts import ScriptLauncher, prepare_scripts
from attnbench.runner.search import Search
from attnbench.runner.side_by_side import answers
from attnbench.runner.state import RunState, require_a_usable_source, source_of

_NEEDED_LATER = ("scipy.special", "attnbench.report.html.page")  # for the verdicts and the report


def run_experiment(
    experiment: Experiment, folder: RunFolder, progress: Progress, shard: Shard | None = None
) -> Results:
    with opened_run(experiment, folder, progress, shard=shard) as (run, gpus), ExitStack() as locks:
        results, scripts = run.results, prepare_scripts(run, locks, experiment.folder)
        run.save()
        if for_fit := {
            key for c in results.cells for key in c.config.train.model_dump(exclude_defaults=True) if key in FIT_KEYS
        }:
            progress.note(f"Only `fit` uses {', '.join(f'train.{key}' for key in sorted(for_fit))}.")
        _measure(run, scripts, gpus, experiment.folder)
        keep_compiled_code(run)
        for script in scripts:
            script.keep_compiled_code()
        folder.tidy(finished=is_finished(results))
    return without_secrets(results)


@contextmanager
def opened_run(
    experiment: Experiment,
    folder: RunFolder,
    progress: Progress,
    *,
    kind: RunKind = "run",
    shard: Shard | None = None,
) -> Iterator[tuple[RunState, list[Gpu]]]:
    """Hold the run's folder and its GPUs, and read its data. The folder stays once the run has been saved."""
    with folder.held():
        progress.stage("Loading torch")
        start = time.monotonic()
        found = survey(experiment, _NEEDED_LATER)
        results = folder.resumed(new_results(kind, experiment, found.plan, found.environment, shard), progress.note)
        results.timeline.setdefault("Loading torch", round(time.monotonic() - start, 3))
        run = RunState(results, folder, found.workplace(folder.cache), progress)
        if scripts := [cell.config.script for cell in results.cells if cell.config.script]:
            here = all(Path(script.directory) == Path.cwd() for script in scripts)
            results.folder = str(folder.path if here else folder.path.resolve())
        progress.planned(results.cells)
        try:
            with _gpus_to_ourselves(run, found.gpus) as gpus:
                _read_data(run, experiment)
                yield run, gpus
        except InputError as error:
            raise experiment.located(error) from None


def _read_data(run: RunState, experiment: Experiment) -> None:
    """End the run before any work if none of its models and data can be used."""
    by_source = partition(run.results.cells, lambda cell: source_of(cell.config))
    jobs = []
    for cells in by_source.values():
        first = next((cell for cell in cells if cell.status == "pending"), None)
        if first and first.config.model and (first.config.is_intercepted or first.config.data.name != "synthetic"):
            jobs.append(CellJob(Task.DATA, run.workplace, first.id, first.config.smallest))
    if not jobs:
        return
    run.stage("Reading the data")
    found = list(answers(jobs, run.capacity, lambda job, _: run.start(job, "data")))
    if len(found) == len(by_source):
        require_a_usable_source([answer for _, answer in found])
    for job, answer in found:
        cells = by_source[source_of(job.config)]
        if answer and answer.unreachable:
            planned = [PlannedCell(c.id, c.group, c.baseline, c.config, c.part) for c in cells]
            run.results.cells += [Cell(**vars(cell)) for cell in as_is_rows(planned, experiment.folder)]
        for cell in cells if answer and (answer.bad_input or answer.unreachable) else ():
            if answer.bad_input or cell.config.attention != AS_IS:
                cell.status, cell.reason = answer.status, answer.reason
    run.progress.planned(run.results.cells)


@contextmanager
def _gpus_to_ourselves(run: RunState, uuids: list[str]) -> Iterator[list[Gpu]]:
    with locked(uuids, run.progress):
        run.started, gpus = time.monotonic(), [Gpu(uuid) for uuid in uuids]
        if any(gpu.utilisation() is None for gpu in gpus):
            run.progress.note("NVML gives no utilisation for this GPU, so another job on it would go unnoticed.")
        yield gpus


def _measure(run: RunState, scripts: list[ScriptLauncher], gpus: list[Gpu], config_folder: Path) -> None:
    cells, settings = run.results.cells, run.results.measure
    launchers: dict[str, Launcher] = {cell.id: script for script in scripts for cell in script.cells}
    launchers |= {cell.id: ModelLauncher(run, cell, gpus) for cell in cells if not cell.config.script}
    scheduler = Scheduler(run, launchers, gpus)
    for script in scripts:
        if any(cell.search_is_due for cell in script.cells):
            Search(script, scheduler, config_folder).go()
    unprepared = [cell for cell in cells if cell.status == "pending" and not cell.check]
    # On a budget, a few at a time get their first trial, so that preparing cannot use it all up.
    step = run.capacity if settings.budget else len(cells)
    while unprepared and not run.out_of_time:
        prepare_cells(run, unprepared[:step])
        unprepared = unprepared[step:]
        find_peaks(run)
        if settings.budget and (untimed := [cell for cell in cells if cell.status == "pending" and cell.check]):
            scheduler.time(untimed)
    find_peaks(run)
    while not run.out_of_time and (due := next_round(cells, settings.trials)):
        done = len(due[0].trials)
        # Nothing is decided between two looks, so those rounds are known ahead. A budget may end after any of them.
        until = next_look(settings.trials, done)
        in_step = all(len(cell.trials) not in range(done + 1, until) for cell in cells if not cell.given_up)
        if in_step and not settings.budget:
            scheduler.time(due, until - done, further=settings.trials - until)
        else:
            scheduler.time(due)
    run.save()


def find_peaks(run: RunState) -> None:
    for cell in run.results.cells:
        if cell.check and not cell.config.script and (key := peak_key(cell.config)) not in run.results.peaks:
            job = CellJob(Task.PEAK_FLOPS, run.workplace, cell.id, cell.sized_config)
            with Forked(job, run.folder.logs / "peak.log", max(60, run.results.measure.timeout)) as child:
                peak: Peak | Failed = child.receive()
            if isinstance(peak, Failed):
                run.progress.note(f"MFU stays blank, since a large matmul failed: {peak.reason}")
                return
            run.results.peaks[key] = peak
