"""One trial: start up, wait for the device, warm up, time a window."""

import gc
from collections.abc import Callable, Generator, Iterator
from functools import partial
from multiprocessing.connection import Connection
from statistics import median

from attnbench.loop.compile_log import CompileTimer
from attnbench.processes.messages import Built, CandidateJob, CellJob, Timed, TrialJob
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.breakdown import add_breakdown
from attnbench.profiling.profile import profile_steps
from attnbench.results.record import Peak, Trial
from attnbench.timing.kinds import time_kinds
from attnbench.timing.peak_flops import peak_flops
from attnbench.timing.shapes import hardly_any_repeat, shapes_in_all
from attnbench.timing.window import clock_of, timed_trial, wait_at_the_gate
from attnbench.verify.calls import CheckAfterWindow
from attnbench.workloads.base import Workload
from attnbench.workloads.set_up import ready_workload, set_up
from attnbench.workloads.steppable import SteppableWorkload

_WARM_UP_SEED = 1 << 32
_SHOWS = 1.05  # a window that is so much longer than its repetition has paid for its new shapes
_BATCHES_FOR_SHAPES = 128


def run_trial(job: TrialJob, connection: Connection) -> None:
    time_workload(ready_workload(job), job, connection)


def time_a_models_kinds(job: CandidateJob) -> dict[str, float | None]:
    return time_kinds(job, ready_workload)


def time_workload(workload: Workload, job: TrialJob, connection: Connection) -> None:
    check = CheckAfterWindow(workload, first=job.round == 0)
    check.warm_up()
    attention = AttentionTimer(workload) if job.profile and not workload.is_attention_alone else None
    workload.open_batches(_WARM_UP_SEED + job.round)()
    workload.run(_steps(workload, check, attention, job, connection))


def _steps(
    workload: Workload, check: CheckAfterWindow, attention: AttentionTimer | None, job: TrialJob, connection: Connection
) -> Iterator[None]:
    config, ranks, compiling, clock = workload.config, workload.ranks, CompileTimer(), clock_of(workload)
    take_timed_batches = workload.open_batches(config.train.seed + job.round)  # the same for all cells of the round
    connection.send(Built())
    connection.recv()
    for _ in range(workload.starting_steps):
        yield
    wait_at_the_gate(workload, clock, connection.send, connection.recv)
    gc.freeze()  # a full collection of all that was imported would take a good part of a second
    time = partial(timed_trial, workload, clock, job.measure, compiling, take_timed_batches, job.round)
    trial = yield from time()
    if isinstance(workload, SteppableWorkload):
        trial = yield from _in_the_long_run(workload, trial, time)
    check.run()
    connection.send(Timed(trial))
    if job.profile:
        profiled, _ = yield from profile_steps(workload, attention, None if ranks.index else job.trace)
        yield from add_breakdown(profiled.profile, workload, median(trial.step_ms), job.measure)
        connection.send(profiled)


def _in_the_long_run(
    workload: SteppableWorkload, first: Trial, time_exactly: Callable[[int], Generator[None, None, Trial]]
) -> Generator[None, None, Trial]:
    """Time the same batches again if the window met new shapes, since a long training pays for each only once."""
    feed, highest, steps = workload.feed, workload.ranks.highest, len(first.step_ms)
    met = list(feed.shapes)
    new = highest(len(set(met) - set(met[: -steps * workload.config.train.accumulate])))
    if not new:
        return first
    again = yield from time_exactly(steps)
    again.warmup_steps, again.steady = first.warmup_steps + steps, first.steady
    if first.seconds > _SHOWS * again.seconds:
        shapes = met + feed.skip(_BATCHES_FOR_SHAPES)
        if highest(hardly_any_repeat(shapes)):
            return first
        again.shape_cost_ms, again.shapes = 1000 * (first.seconds - again.seconds) / new, shapes_in_all(shapes)
    return again


def find_peak_flops(job: CellJob) -> Peak:
    workload = set_up(job)
    return peak_flops(workload.precision.compute, workload.device)
