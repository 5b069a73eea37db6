"""A run from start to end: survey the machine, read the data, prepare, time in rounds."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from attnbench.config.experiment import Experiment
from attnbench.errors import InputError
from attnbench.measure.gpu import Gpu
from attnbench.measure.jobs import DataJob, Failed, PeakJob
from attnbench.results.ranking import next_round
from attnbench.results.record import Peak, Results, peak_key
from attnbench.sweep.folder import RunFolder, new_results
from attnbench.sweep.pool import capacity
from attnbench.sweep.preparation import prepare_cells
from attnbench.sweep.processes import ask
from attnbench.sweep.progress import Progress
from attnbench.sweep.rounds import Rounds
from attnbench.sweep.state import Run
from attnbench.sweep.survey import survey


def run_experiment(experiment: Experiment, folder: RunFolder, command: str, progress: Progress) -> Results:
    with folder.held():
        progress.stage("Loading torch")
        found = survey(experiment)
        results = folder.resumed(new_results(experiment.name, command, found.plan, found.environment))
        run = Run(results, folder, found.workplace(folder.cache), progress)
        progress.planned(results.cells)
        try:
            _read_data(run)
            run.save()
            with _gpu_to_ourselves(run) as gpu:
                _measure(run, gpu)
        except InputError as error:
            raise experiment.located(error) from None
        unfinished = any(cell.status == "pending" for cell in results.cells)
        folder.tidy(finished=not unfinished and not next_round(results.cells, results.measure.trials))
    return results


def _read_data(run: Run) -> None:
    pending = [cell for cell in run.results.cells if cell.status == "pending" and cell.config.data.name != "synthetic"]
    for cell in {(cell.config.model.model_dump_json(), cell.config.data): cell for cell in pending}.values():
        run.progress.stage("Reading the data")
        answer = ask(DataJob(run.workplace, cell.id, cell.config), run.folder.logs / "data.log", int)
        if isinstance(answer, Failed):
            raise InputError(f"data: cannot be read: {answer.reason}")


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
            job = PeakJob(run.workplace, cell.id, cell.config)
            peak = ask(job, run.folder.logs / "peak.log", Peak, max(60, run.results.measure.timeout))
            if isinstance(peak, Failed):
                run.progress.note(f"MFU stays blank, since a large matmul failed: {peak.reason}")
                return
            run.results.peaks[key] = peak
