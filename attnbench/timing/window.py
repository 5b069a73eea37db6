"""From a workload's first steps to the record of its window."""

import gc
import math
import time
from collections.abc import Callable, Generator
from dataclasses import asdict
from typing import Any

from attnbench.attention.backend import PLANNING
from attnbench.attention.check.case import WrongError
from attnbench.config.schema import MeasureSettings
from attnbench.host import seconds_without_a_core
from attnbench.loop.compile_log import CompileTimer
from attnbench.processes.messages import AtGate
from attnbench.profiling.memory import footprint_at_rest, forget_peak, lasting_parts, with_cuda_peak
from attnbench.results.record import Trial
from attnbench.timing.finite_weights import require_finite_weights
from attnbench.timing.timer import Clock, SharedClock, WarmUp, Window, time_window, warm_up
from attnbench.workloads.base import Workload

_MAX_WINDOWS = 4


def wait_at_the_gate(
    workload: Workload, clock: Clock, send: Callable[[AtGate], None], wait: Callable[[], object]
) -> None:
    """Sleep until the scheduler gives this turn the device."""
    clock.settled()
    gc.collect()  # or what compiling left behind would stall a step of the window
    send(AtGate(footprint_at_rest(workload)))
    wait()


def clock_of(workload: Workload) -> Clock:
    device, ranks = workload.device, workload.ranks
    return Clock(device) if ranks.count == 1 else SharedClock(device, ranks.highest)


def timed_trial(
    workload: Workload,
    clock: Clock,
    measure: MeasureSettings,
    compiling: CompileTimer,
    take_timed_batches: Callable[[], None],
    number: int,
    exactly: int | None = None,
) -> Generator[None, None, Trial]:
    """Warm up, and time the window of round `number`. With `exactly`, time the very next steps, and so many."""
    device, ranks = workload.device, workload.ranks

    def compilations() -> int:
        return int(ranks.highest(compiling.events + workload.backend.compilations()))

    if exactly:
        warm, measure = WarmUp(0, True, 1.0), measure.model_copy(update={"min_steps": exactly, "seconds": 0})
    else:
        warm = yield from warm_up(clock, measure, compilations)
    # A batch of a new kind can compile once more. That is no part of a long training's pace, so it is timed again.
    for _ in range(_MAX_WINDOWS):
        take_timed_batches()
        forget_peak(device)
        compile_seconds, compiles = compiling.seconds, compilations()
        began, planned, waited = time.time(), PLANNING.seconds, seconds_without_a_core()
        window = yield from time_window(clock, measure, warm.step_seconds)
        if not (compiles := compilations() - compiles) or exactly:
            break
    host = {"planning_seconds": PLANNING.seconds - planned, "waiting_seconds": seconds_without_a_core() - waited}
    loss = None if workload.last_loss is None else float(workload.last_loss)
    if loss is not None and not math.isfinite(loss):
        raise WrongError(f"the loss became {loss}, and NaNs are not timed. Lower the learning rate if all rows say so")
    require_finite_weights(workload.optimizers())
    warming = {"warmup_steps": workload.starting_steps + warm.steps, "steady": warm.steady}
    compiled = {"compile_seconds": compile_seconds, "compiles_in_window": compiles, "recompile_limit": compiling.limit}
    compiled["under_cuda_graphs"] = compiling.cuda_graphs > 0
    return trial_of(workload, window, round=number, loss=loss, began=began, **warming, **compiled, **host)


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
            "tokens": own.tokens and sum(trial.tokens or 0 for trial in trials),
            "slots": own.slots and sum(trial.slots or 0 for trial in trials),
            "flops": sum(trial.flops or 0 for trial in trials) if all(trial.flops for trial in trials) else None,
            "data_seconds": max(trial.data_seconds for trial in trials),
            "memory": max((t.memory for t in trials if t.memory), key=lambda memory: memory.peak_bytes, default=None),
        }
    )
