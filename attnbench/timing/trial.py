"""One trial: start up, wait for the device, warm up, time a window."""

import gc
from collections.abc import Iterator
from multiprocessing.connection import Connection

from attnbench.loop.compile_log import CompileTimer
from attnbench.processes.messages import Built, CellJob, Timed, TrialJob
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.profile import profile_steps
from attnbench.results.record import Peak
from attnbench.timing.peak_flops import peak_flops
from attnbench.timing.window import clock_of, timed_trial, wait_at_the_gate
from attnbench.verify.calls import CheckAfterWindow
from attnbench.workloads.base import Workload
from attnbench.workloads.set_up import ready_workload, set_up

_WARM_UP_SEED = 1 << 32


def run_trial(job: TrialJob, connection: Connection) -> None:
    time_workload(ready_workload(job), job, connection)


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
    trial = yield from timed_trial(workload, clock, job.measure, compiling, take_timed_batches, job.round)
    check.run()
    connection.send(Timed(trial))
    if job.profile:
        profiled, _ = yield from profile_steps(workload, attention, None if ranks.index else job.trace)
        connection.send(profiled)


def find_peak_flops(job: CellJob) -> Peak:
    workload = set_up(job)
    return peak_flops(workload.precision.compute, workload.device)
