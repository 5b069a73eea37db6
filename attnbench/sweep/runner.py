"""A run from start to end: survey the machine, read the data, prepare, time in rounds."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from attnbench.config.experiment import Experiment
from attnbench.config.subjects import HfSettings, OwnSettings
from attnbench.errors import InputError
from attnbench.measure.gpu import Gpu
from attnbench.measure.jobs import DataJob, Failed, PeakJob
from attnbench.results.ranking import next_round
from attnbench.results.record import Peak, Results, Shard, peak_key
from attnbench.sweep.folder import RunFolder, new_results
from attnbench.sweep.pool import answers, capacity
from attnbench.sweep.preparation import prepare_cells
from attnbench.sweep.processes import ask
from attnbench.sweep.progress import Progress
from attnbench.sweep.rounds import Rounds
from attnbench.sweep.state import Run
from attnbench.sweep.survey import survey


def run_experiment(
    experiment: Experiment, folder: RunFolder, command: str, progress: Progress, shard: Shard | None = None
) -> Results:
    with folder.held():
        progress.stage("Loading torch")
        found = survey(experiment)
        results = folder.resumed(new_results(experiment.name, command, found.plan, found.environment, shard))
        run = Run(results, folder, found.workplace(folder.cache), progress)
        progress.planned(results.cells)
        try:
            with _gpu_to_ourselves(run) as gpu:
                _read_data(run)
                run.save()
                _measure(run, gpu)
        except InputError as error:
            raise experiment.located(error) from None
        unfinished = any(cell.status == "pending" for cell in results.cells)
        folder.tidy(finished=not unfinished and not next_round(results.cells, results.measure.trials))
    return results


def _read_data(run: Run) -> None:
    """So that bad data, or a model that cannot be used, ends the run before any work. Other failures are a cell's."""
    sources = {}
    for cell in run.results.cells:
        config = cell.config.smallest
        foreign = isinstance(config.model, HfSettings | OwnSettings)
        if cell.status == "pending" and config.model and (foreign or config.data.name != "synthetic"):
            sources[config.model_dump_json(include={"model", "data"})] = DataJob(run.workplace, cell.id, config)
    if sources:
        run.progress.stage("Reading the data")
        list(answers(sources.values(), lambda job: run.start(job, "data"), capacity()))


@contextmanager
def _gpu_to_ourselves(run: Run) -> Iterator[Gpu | None]:
    uuid = run.results.environment.device.uuid
    if uuid is None:
        yield None
        return
    # Not TMPDIR, which schedulers make private to each job.
    shared = Path("/tmp") if Path("/tmp").is_dir() else Path(tempfile.gettempdir())
    lock = FileLock(shared / f"attnbench-{uuid}.lock", mode=0o666)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        run.progress.stage("Waiting for another run to finish with this GPU")
        lock.acquire()
    run.started = time.monotonic()
    try:
        gpu = Gpu(uuid)
        if gpu.utilisation() is None:
            run.progress.note("NVML gives no utilisation for this GPU, so another job on it would go unnoticed.")
        yield gpu
    finally:
        lock.release()


def _measure(run: Run, gpu: Gpu | None) -> None:
    cells, settings = run.results.cells, run.results.measure
    rounds = Rounds(run, gpu)
    unprepared = [cell for cell in cells if cell.status == "pending" and not cell.check]
    # On a budget, a few at a time get their first trial, so that preparing cannot use it all up.
    step = capacity() if settings.budget else len(cells)
    while unprepared and not run.out_of_time:
        prepare_cells(run, unprepared[:step])
        unprepared = unprepared[step:]
        _find_peaks(run)
        if untimed := [cell for cell in cells if cell.status == "pending" and cell.check]:
            rounds.time(untimed)
    _find_peaks(run)
    while not run.out_of_time and (due := next_round(cells, settings.trials)):
        rounds.time(due)
    run.save()


def _find_peaks(run: Run) -> None:
    for cell in run.results.cells:
        if cell.check and (key := peak_key(cell.config)) not in run.results.peaks:
            job = PeakJob(run.workplace, cell.id, cell.sized_config)
            peak = ask(job, run.folder.logs / "peak.log", Peak, max(60, run.results.measure.timeout))
            if isinstance(peak, Failed):
                run.progress.note(f"MFU stays blank, since a large matmul failed: {peak.reason}")
                return
            run.results.peaks[key] = peak
