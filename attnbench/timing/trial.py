"""One trial: start up, wait for the device, warm up, time a window."""

import gc
import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from multiprocessing.connection import Connection
from typing import Any

from attnbench.attention.check.case import WrongError
from attnbench.loop.compile_log import CompileTimer
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.memory import (
    footprint_at_rest,
    forget_peak,
    lasting_parts,
    require_within_limit,
    with_cuda_peak,
)
from attnbench.profiling.profile import profile_steps
from attnbench.results.record import Peak, Trial
from attnbench.timing.peak_flops import peak_flops
from attnbench.timing.timer import Clock, SharedClock, Window, time_window, warm_up
from attnbench.verify.calls import CheckAfterWindow
from attnbench.workers.messages import AtGate, Built, CellJob, TrialJob
from attnbench.workloads.base import Workload
from attnbench.workloads.build import set_up

_WARM_UP_SEED = 1 << 32
_MAX_WINDOWS = 4


def run_trial(job: TrialJob, connection: Connection) -> None:
    workload = set_up(job)
    workload.use(workload.backend)
    time_workload(workload, job, connection)


def time_workload(workload: Workload, job: TrialJob, connection: Connection) -> None:
    check = CheckAfterWindow(workload, first=job.round == 0)
    check.warm_up()
    attention = AttentionTimer(workload) if job.profile and not workload.is_attention_alone else None
    workload.open_batches(_WARM_UP_SEED + job.round)()
    workload.run(_steps(workload, check, attention, job, connection))


def _steps(
    workload: Workload, check: CheckAfterWindow, attention: AttentionTimer | None, job: TrialJob, connection: Connection
) -> Iterator[None]:
    device, config = workload.device, workload.config
    ranks, compiling = workload.ranks, CompileTimer()
    clock = Clock(device) if ranks.count == 1 else SharedClock(device, ranks.highest)
    take_timed_batches = workload.open_batches(config.train.seed + job.round)  # the same for all cells of the round
    connection.send(Built())
    connection.recv()
    for _ in range(workload.starting_steps):
        yield
    clock.settled()
    footprint = footprint_at_rest(workload)
    # What imports and compiling left behind would make one full collection a stall of a good part of a second.
    gc.collect()
    gc.freeze()
    connection.send(AtGate(footprint))
    connection.recv()

    def compilations() -> int:
        return int(ranks.highest(compiling.events + workload.backend.compilations()))

    warm = yield from warm_up(clock, job.measure, compilations)
    # A batch of a new kind can compile once more. That is no part of a long training's pace, so it is timed again.
    for _ in range(_MAX_WINDOWS):
        take_timed_batches()
        forget_peak(device)
        compile_seconds, compiles = compiling.seconds, compilations()
        window = yield from time_window(clock, job.measure, warm.step_seconds)
        if not (compiles := compilations() - compiles):
            break
    loss = None if workload.last_loss is None else float(workload.last_loss)
    if loss is not None and not math.isfinite(loss):
        raise WrongError(f"the loss became {loss}, and NaNs are not timed. Lower train.lr if all rows say so")
    warming = {"warmup_steps": workload.starting_steps + warm.steps, "steady": warm.steady}
    compiled = {"compile_seconds": compile_seconds, "compiles_in_window": compiles}
    trial = trial_of(workload, window, round=job.round, loss=loss, **warming, **compiled)
    check.run()
    connection.send(trial)
    if job.profile:
        profiled, trace = yield from profile_steps(workload, attention, None if ranks.index else job.trace)
        if device.type == "cpu":
            parts = lasting_parts(workload)
            memory = parts.model_copy(update={"peak_bytes": parts.peak_bytes + int(ranks.highest(trace.rise_bytes))})
            require_within_limit(memory, config.memory_limit)
            profiled = replace(profiled, memory=memory)
        connection.send(profiled)


def trial_of(workload: Workload, window: Window, **fields: Any) -> Trial:
    """Sum up a window that has just closed: all ranks' work, in the slowest's time and the largest's memory."""
    own = Trial(
        seconds=window.seconds,
        step_ms=window.step_ms,
        **asdict(workload.work(len(window.step_ms))),
        memory=with_cuda_peak(lasting_parts(workload), workload) if workload.device.type == "cuda" else None,
        ranks=workload.ranks.count,
        **fields,
    )
    trials = workload.ranks.gather(own)
    return own.model_copy(
        update={
            "seconds": max(trial.seconds for trial in trials),
            "tokens": sum(trial.tokens for trial in trials),
            "slots": sum(trial.slots for trial in trials),
            "flops": sum(trial.flops or 0 for trial in trials) if all(trial.flops for trial in trials) else None,
            "data_seconds": max(trial.data_seconds for trial in trials),
            "memory": max((t.memory for t in trials if t.memory), key=lambda memory: memory.peak_bytes, default=None),
        }
    )


def find_peak_flops(job: CellJob, connection: Connection) -> Peak:
    workload = set_up(job)
    return peak_flops(workload.precision.compute, workload.device)
