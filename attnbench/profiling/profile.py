"""Profiles a few steps after a trial's window has closed, in the process that was timed."""

from collections.abc import Generator
from pathlib import Path

from attnbench.attention.backend import Backend
from attnbench.loop.trainer import Loop
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.hazards import syncs_in_a_step, syncs_that_a_gpu_would_have
from attnbench.profiling.kernels import families, family_of, short_name
from attnbench.profiling.trace import Trace, traced
from attnbench.results.record import Profile
from attnbench.timing.memory import lasting_parts
from attnbench.timing.timer import Clock
from attnbench.workers.messages import Profiled

_STEPS = 2


def profile_steps(
    loop: Loop, backend: Backend, attention: AttentionTimer | None, file: Path | None
) -> Generator[None, None, Profiled]:
    subject = loop.subject
    on_gpu = subject.device.type == "cuda"
    # Before the profiler, which leaves launches slower once it has been attached.
    launch_ms = (yield from _launch_ms(Clock(subject.device))) if on_gpu else None
    if on_gpu:
        syncs = yield from syncs_in_a_step()
    else:
        syncs = syncs_that_a_gpu_would_have(subject, loop.feed.at(loop.feed.position))
    trace = yield from traced(subject.device, _STEPS, file)
    kernels = [name for name in trace.kernels if family_of(name)]
    forward_ms, backward_ms = attention.measure() if attention and trace.kernels else (None, None)
    profile = Profile(
        phases_ms=trace.phases_ms,
        launch_ms=launch_ms,
        launches=round(trace.launches) if on_gpu else None,
        attention_forward_ms=forward_ms,
        attention_backward_ms=backward_ms,
        host_syncs=syncs,
        fallback=_fallback(backend, trace),
    )
    parts = lasting_parts(subject, loop.optimizers)
    peak = parts.peak_bytes + int(loop.feed.ranks.highest(trace.rise_bytes))
    memory = None if on_gpu else parts.model_copy(update={"peak_bytes": peak})
    family = " + ".join(families(kernels)) or None
    return Profiled(sorted(set(map(short_name, kernels))), family, profile, trace.graph_launches > 0, memory)


def _launch_ms(clock: Clock) -> Generator[None, None, float]:
    """How long the host takes to hand an idle GPU one step."""
    times = []
    for _ in range(_STEPS + 1):
        start = clock.settled()
        yield
        times.append(clock.host() - start)
    return 1000 * min(times)


def _fallback(backend: Backend, trace: Trace) -> str | None:
    ran = families(trace.kernels)
    if "aten::_scaled_dot_product_attention_math" in trace.operators and backend.runs != frozenset():
        return "SDPA ran its unfused math kernel, which holds the whole score matrix"
    if backend.runs is None or not trace.kernels:
        return None
    if backend.runs and not ran:
        return "no fused attention kernel ran"
    strangers = [family for family in ran if family not in backend.runs]
    return f"{' and '.join(strangers)} kernels ran, which are not this backend's" if strangers else None
