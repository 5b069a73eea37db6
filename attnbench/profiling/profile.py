"""Profiles a few steps after a trial's window has closed, in the process that was timed."""

from collections.abc import Generator
from pathlib import Path

from attnbench.attention.backend import Backend, Kernels
from attnbench.attention.backends.sdpa import MATH
from attnbench.attention.intercept.flex_calls import UNCOMPILED
from attnbench.loop import phases
from attnbench.processes.messages import Profiled
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.hazards import syncs_in_a_step, syncs_that_a_gpu_would_have
from attnbench.profiling.kernels import families, short_name
from attnbench.profiling.memory import lasting_parts, require_within_limit
from attnbench.profiling.trace import Trace, synchronize, traced
from attnbench.profiling.usual_steps import until_usual
from attnbench.results.record import Profile
from attnbench.workloads.base import Workload

_STEPS = 2
_MOST_LAUNCHES, _SECONDS_OF_LAUNCHES = 16, 0.15
_UNCOMPILED_FLEX = (
    "flex_attention was called outside of torch.compile, so it ran unfused and held the whole score matrix",
    "Call torch.compile(flex_attention) in its place",
)


def profile_steps(
    workload: Workload, attention: AttentionTimer | None, file: Path | None
) -> Generator[None, None, tuple[Profiled, Trace]]:
    device, backend = workload.device, workload.backend
    on_gpu = device.type == "cuda"
    # Before the profiler, which leaves launches slower once it has been attached.
    launch_ms = (yield from _launch_ms(workload)) if on_gpu else None
    syncs = (yield from syncs_in_a_step()) if on_gpu else syncs_that_a_gpu_would_have(workload)
    uncompiled = UNCOMPILED.calls
    trace = yield from traced(device, _STEPS, file)
    if not workload.made_usual_steps(_STEPS):
        trace = (yield from until_usual(workload, lambda: traced(device, 1, file)))[-1]
    fused = {family: names for family, names in families(trace.kernels).items() if not family.fallback}
    # An unfused path that ran although the backend is meant to be fused.
    unfused = None if _is_unfused(backend) else next((x for x in families(trace.operators) if x.fallback), None)
    hint = backend.fallback_hint
    fallback = unfused.fallback if unfused else _other_kernels(backend, trace, list(fused))
    if UNCOMPILED.calls > uncompiled:
        fallback, hint = _UNCOMPILED_FLEX
    profile = Profile(
        phases_ms=trace.phases_ms,
        launch_ms=launch_ms,
        launches=round(trace.launches) if on_gpu else None,
        host_syncs=syncs,
        fallback=fallback,
        fallback_hint=hint,
        fell_back_to_math=unfused == MATH,
        kernel_families=sorted(family.family for family in fused),
        generated_kernels=any(family.generated for family in (*fused, *(backend.kernels or ()))),
        **(attention.measure_within(trace.phases_ms) if attention and trace.kernels else {}),
    )
    kernels = sorted({short_name(name) for names in fused.values() for name in names})
    family = " + ".join(profile.kernel_families) or None
    note = attention and attention.failure and f"{backend.name} has no time for attention alone: {attention.failure}"
    memory = None
    if not on_gpu:
        parts, rise = lasting_parts(workload), int(workload.ranks.highest(trace.rise_bytes))
        memory = parts.model_copy(update={"peak_bytes": parts.peak_bytes + rise})
        require_within_limit(memory, workload.config.memory_limit)
    return Profiled(kernels, family, profile, trace.graph_launches > 0, memory, note or None), trace


def _launch_ms(workload: Workload) -> Generator[None, None, float]:
    """Time how long the host takes to hand an idle GPU one step. Other jobs only add to that, so the least counts."""

    def launch() -> Generator[None, None, float]:
        synchronize(workload.device)
        start = phases.timed_seconds()
        yield
        return phases.timed_seconds() - start

    began = phases.timed_seconds()
    times = yield from until_usual(workload, launch)
    while len(times) < _MOST_LAUNCHES:
        if len(times) > _STEPS and workload.ranks.highest(phases.timed_seconds() - began) > _SECONDS_OF_LAUNCHES:
            break
        times.append((yield from launch()))
    return 1000 * min(times)


def _is_unfused(backend: Backend) -> bool:
    return backend.kernels is not None and all(family.fallback for family in backend.kernels)


def _other_kernels(backend: Backend, trace: Trace, ran: list[Kernels]) -> str | None:
    """Say so if the fused kernels that ran are not those that the backend states."""
    if (own := backend.kernels) is None or not trace.kernels:
        return None
    if not _is_unfused(backend) and not ran:
        return "no fused attention kernel ran"
    strangers = sorted(family.family for family in ran if family.pattern not in {each.pattern for each in own})
    return f"{' and '.join(strangers)} kernels ran, which are not this backend's" if strangers else None
