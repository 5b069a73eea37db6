"""One trial: start up, wait for the device, warm up, time a window."""

import gc
import math
from collections import Counter
from collections.abc import Iterator
from multiprocessing.connection import Connection

from attnbench.attention.check import WrongError
from attnbench.attention.registry import get_backend
from attnbench.measure.compile_log import CompileLog
from attnbench.measure.jobs import AtGate, TrialJob
from attnbench.measure.memory import footprint, forget_peak, lasting_parts, with_cuda_peak
from attnbench.measure.profile import profile_steps
from attnbench.measure.timer import Clock, time_window, warm_up
from attnbench.results.record import Trial
from attnbench.training.loop import Feed, TrainingLoop
from attnbench.training.subject import Subject

_STARTING_STEPS = 2  # these load the compiled code and allocate the optimizer's state
_WARM_UP_SEED = 1 << 32
_TRAINING_FLOPS = 3  # the backward pass has twice the matmuls of the forward pass


def run_trial(subject: Subject, job: TrialJob, connection: Connection) -> None:
    subject.use(get_backend(subject.config.attention))
    loop = TrainingLoop(subject, Feed(subject.batches(_WARM_UP_SEED + job.round)))
    loop.run(_steps(loop, job, connection))


def _steps(loop: TrainingLoop, job: TrialJob, connection: Connection) -> Iterator[None]:
    subject = loop.subject
    device, config = subject.device, subject.config
    clock, log = Clock(device), CompileLog()
    timed_batches = subject.batches(config.train.seed + job.round)  # the same for all cells of the round
    for _ in range(_STARTING_STEPS):
        yield
    clock.settled()
    # What imports and compiling left behind would make one full collection a stall of a good part of a second.
    gc.collect()
    gc.freeze()
    connection.send(AtGate(footprint(device)))
    connection.recv()

    warm = yield from warm_up(clock, job.measure, lambda: log.events)
    loop.feed.switch_to(timed_batches)
    forget_peak(device)
    compile_seconds, compiles = log.seconds, log.events
    window = yield from time_window(clock, job.measure, warm.step_seconds)

    parts = lasting_parts(subject.module, loop.trainer.optimizers)
    memory = with_cuda_peak(parts, device) if device.type == "cuda" else None
    assert loop.last_loss is not None
    if not math.isfinite(loss := float(loop.last_loss) * config.train.accumulate):
        raise WrongError(
            f"the loss became {loss} in training, and NaNs are not timed. Lower train.lr if all rows say so"
        )
    served = Counter(loop.feed.served)
    flops = [count * times for lengths, times in served.items() if (count := subject.flops(lengths))]
    connection.send(
        Trial(
            round=job.round,
            seconds=window.seconds,
            step_ms=window.step_ms,
            tokens=sum(lengths.tokens for lengths in served.elements()),
            slots=sum(lengths.slots for lengths in served.elements()),
            flops=_TRAINING_FLOPS * sum(flops) if flops else None,
            warmup_steps=_STARTING_STEPS + warm.steps,
            steady=warm.steady,
            loss=loss,
            memory=memory,
            compile_seconds=compile_seconds,
            compiles_in_window=log.events - compiles,
        )
    )
    if job.profile:
        connection.send((yield from profile_steps(device, parts)))
