"""One trial: start up, wait for the device, warm up, time a window."""

import gc
import math
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection

from attnbench.attention.backend import Backend
from attnbench.attention.check import WrongError
from attnbench.attention.registry import get_backend
from attnbench.measure.attention_time import AttentionTimer
from attnbench.measure.compile_log import CompileTimer
from attnbench.measure.jobs import AtGate, TrialJob
from attnbench.measure.memory import footprint, forget_peak, lasting_parts, require_within_limit, with_cuda_peak
from attnbench.measure.profile import profile_steps
from attnbench.measure.timer import Clock, time_window, warm_up
from attnbench.results.record import Trial
from attnbench.training.loop import Feed, Loop
from attnbench.training.plain_loop import loop_for
from attnbench.training.subject import Subject

_WARM_UP_SEED = 1 << 32
# The backward pass has twice the matmuls of the forward pass.
_FLOPS = {"forward": 1, "backward": 2, "both": 3}


def run_trial(subject: Subject, job: TrialJob, connection: Connection) -> None:
    backend = get_backend(subject.config.attention)
    subject.use(backend)
    attention = AttentionTimer(subject, backend) if job.profile and not subject.config.op else None
    loop = loop_for(subject, Feed(subject.batches(_WARM_UP_SEED + job.round)))
    loop.run(_steps(loop, backend, attention, job, connection))


def _steps(
    loop: Loop, backend: Backend, attention: AttentionTimer | None, job: TrialJob, connection: Connection
) -> Iterator[None]:
    subject = loop.subject
    device, config = subject.device, subject.config
    clock, compiling = Clock(device), CompileTimer()
    timed_batches = subject.batches(config.train.seed + job.round)  # the same for all cells of the round
    for _ in range(subject.starting_steps):
        yield
    clock.settled()
    # What imports and compiling left behind would make one full collection a stall of a good part of a second.
    gc.collect()
    gc.freeze()
    connection.send(AtGate(footprint(device)))
    connection.recv()

    warm = yield from warm_up(clock, job.measure, lambda: compiling.events)
    loop.feed.switch_to(timed_batches)
    forget_peak(device)
    compile_seconds, compiles = compiling.seconds, compiling.events
    window = yield from time_window(clock, job.measure, warm.step_seconds)

    parts = lasting_parts(subject, loop.optimizers)
    loss = None if loop.last_loss is None else float(loop.last_loss) * config.train.accumulate
    if loss is not None and not math.isfinite(loss):
        raise WrongError(f"the loss became {loss}, and NaNs are not timed. Lower train.lr if all rows say so")
    served = Counter(loop.feed.served)
    flops = [count * times for lengths, times in served.items() if (count := subject.flops(lengths))]
    connection.send(
        Trial(
            round=job.round,
            seconds=window.seconds,
            step_ms=window.step_ms,
            tokens=sum(lengths.tokens for lengths in served.elements()),
            slots=sum(lengths.slots for lengths in served.elements()),
            flops=_FLOPS[config.pass_] * sum(flops)
            if flops and len(flops) == sum(x.tokens > 0 for x in served)
            else None,
            data_seconds=loop.feed.seconds,
            warmup_steps=subject.starting_steps + warm.steps,
            steady=warm.steady,
            loss=loss,
            memory=with_cuda_peak(parts, subject) if device.type == "cuda" else None,
            compile_seconds=compile_seconds,
            compiles_in_window=compiling.events - compiles,
        )
    )
    if job.profile:
        profiled = yield from profile_steps(loop, backend, attention, parts, job.trace)
        if profiled.memory:
            require_within_limit(profiled.memory, config.memory_limit)
        connection.send(profiled)
