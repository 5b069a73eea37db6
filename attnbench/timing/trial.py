"""One trial: start up, wait for the device, warm up, time a window."""

import gc
import math
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from attnbench.attention.backend import Backend
from attnbench.attention.check.case import WrongError
from attnbench.loop.compile_log import CompileTimer
from attnbench.loop.distributed import Ranks
from attnbench.loop.trainer import Feed, Loop, loop_for
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.profile import profile_steps
from attnbench.results.record import Trial
from attnbench.timing.memory import footprint_at_rest, forget_peak, lasting_parts, require_within_limit, with_cuda_peak
from attnbench.timing.timer import Clock, SharedClock, Window, time_window, warm_up
from attnbench.workers.messages import AtGate, Built, TrialJob
from attnbench.workloads.model import Subject

_WARM_UP_SEED = 1 << 32
# The backward pass has twice the matmuls of the forward pass.
_FLOPS = {"forward": 1, "backward": 2, "both": 3}


def run_trial(subject: Subject, job: TrialJob, connection: Connection) -> None:
    backend = subject.backend
    subject.use(backend)
    attention = AttentionTimer(subject, backend) if job.profile and not subject.config.op else None
    loop = loop_for(subject, Feed(subject.batches(_WARM_UP_SEED + job.round), Ranks(job.rank)))
    loop.run(_steps(loop, backend, attention, job, connection))


def _steps(
    loop: Loop, backend: Backend, attention: AttentionTimer | None, job: TrialJob, connection: Connection
) -> Iterator[None]:
    subject = loop.subject
    device, config = subject.device, subject.config
    ranks, compiling = loop.feed.ranks, CompileTimer()
    clock = Clock(device) if ranks.count == 1 else SharedClock(device, ranks.highest)
    timed_batches = subject.batches(config.train.seed + job.round)  # the same for all cells of the round
    connection.send(Built())
    connection.recv()
    for _ in range(subject.starting_steps):
        yield
    clock.settled()
    footprint = footprint_at_rest(subject)
    # What imports and compiling left behind would make one full collection a stall of a good part of a second.
    gc.collect()
    gc.freeze()
    connection.send(AtGate(footprint))
    connection.recv()

    warm = yield from warm_up(clock, job.measure, lambda: int(ranks.highest(compiling.events)))
    loop.feed.switch_to(timed_batches)
    forget_peak(device)
    compile_seconds, compiles = compiling.seconds, compiling.events
    window = yield from time_window(clock, job.measure, warm.step_seconds)

    loss = None if loop.last_loss is None else float(loop.last_loss)
    if loss is not None and not math.isfinite(loss):
        raise WrongError(f"the loss became {loss}, and NaNs are not timed. Lower train.lr if all rows say so")
    warming = {"warmup_steps": subject.starting_steps + warm.steps, "steady": warm.steady}
    compiled = {"compile_seconds": compile_seconds, "compiles_in_window": compiling.events - compiles}
    connection.send(trial_of(loop, window, round=job.round, loss=loss, **warming, **compiled))
    if job.profile:
        profiled = yield from profile_steps(loop, backend, attention, None if ranks.index else job.trace)
        if profiled.memory:
            require_within_limit(profiled.memory, config.memory_limit)
        connection.send(profiled)


def trial_of(loop: Loop, window: Window, **fields: Any) -> Trial:
    """Of the batches that the feed has served: all ranks' work, in the slowest's time and the largest's memory."""
    subject, served = loop.subject, Counter(lengths for lengths, _ in loop.feed.served)
    flops = [(subject.flops(lengths), times) for lengths, times in served.items()]
    known = all(count is not None for count, _ in flops)
    own = Trial(
        seconds=window.seconds,
        step_ms=window.step_ms,
        tokens=sum(lengths.tokens * times for lengths, times in served.items()),
        slots=sum(lengths.slots * times for lengths, times in served.items()),
        flops=_FLOPS[subject.config.pass_] * sum((count or 0) * times for count, times in flops) if known else None,
        data_seconds=sum(seconds for _, seconds in loop.feed.served),
        memory=with_cuda_peak(lasting_parts(subject, loop.optimizers), subject)
        if subject.device.type == "cuda"
        else None,
        ranks=loop.feed.ranks.count,
        **fields,
    )
    trials = loop.feed.ranks.gather(own)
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
