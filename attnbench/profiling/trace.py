"""Reads torch's profiler: what ran, and in which part of a step."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Generator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile, record_function

from attnbench.loop import phases
from attnbench.results.record import Phase

_MARK = "phase: "


@dataclass
class Trace:
    """What the profiler saw, with each figure averaged to one step."""

    phases_ms: dict[Phase, float] = field(default_factory=dict)  # the GPU's own time, or the clock's on CPU
    kernels: set[str] = field(default_factory=set)  # on CPU, the operators
    operators: set[str] = field(default_factory=set)
    launches: float = 0
    graph_launches: float = 0
    rise_bytes: int = 0  # on CPU: how far memory rose above what the first step found


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def traced(device: torch.device, steps: int, file: Path | None = None) -> Generator[None, None, Trace]:
    on_gpu = device.type == "cuda"
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    synchronize(device)
    with profile(activities=activities, profile_memory=not on_gpu) as run, phases.listening(_mark):
        for _ in range(steps):
            yield
        synchronize(device)
    assert run.profiler
    events = run.profiler.kineto_results.events()
    trace = Trace(operators={event.name() for event in events if event.device_type() == DeviceType.CPU})
    if on_gpu:
        _add_gpu_work(trace, events, steps)
    else:
        changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
        trace.kernels, trace.rise_bytes = trace.operators, max(accumulate(n for _, n in changes), default=0)
        trace.phases_ms = yield from clocked(steps)  # without the profiler, which slows a CPU's work
    if file:
        file.parent.mkdir(exist_ok=True)
        run.export_chrome_trace(str(file))
    return trace


def load_the_profiler(device: torch.device) -> None:
    """A process's first trace is slow to begin, and others need not wait for that."""
    for _ in traced(device, 1):
        pass


def _mark(phase: Phase) -> None:
    with record_function(_MARK + phase):
        pass


def _add_gpu_work(trace: Trace, events: list[Any], steps: int) -> None:
    """Add each kernel's time to the phase in which the host launched it."""
    host = [event for event in events if event.device_type() == DeviceType.CPU]
    marks = sorted((e.start_ns(), e.name().removeprefix(_MARK)) for e in host if e.name().startswith(_MARK))
    launched = {
        e.correlation_id(): e.start_ns() for e in host if e.name().startswith(("cuda", "cu")) and "::" not in e.name()
    }
    times, totals = [at for at, _ in marks], defaultdict[Any, float](float)
    for event in events:
        if event.device_type() != DeviceType.CUDA or event.is_user_annotation():
            continue
        if event.name().startswith("nccl"):  # they run beside the others, and spin while they wait for a rank
            continue
        at = launched.get(event.correlation_id(), event.start_ns())
        phase = marks[max(0, bisect_right(times, at) - 1)][1] if marks else "forward"
        totals[phase] += event.duration_ns() / 1e6 / steps
        trace.kernels.add(event.name())
        trace.launches += 1 / steps
    trace.phases_ms = dict(totals)
    trace.graph_launches = sum("GraphLaunch" in event.name() for event in host) / steps


def clocked(steps: int) -> Generator[None, None, dict[Phase, float]]:
    """The host's milliseconds in each phase of the quickest of some steps. One without phases is all `forward`."""
    runs = []
    for _ in range(steps):
        marks: list[tuple[Any, float]] = []
        begun = phases.timed_seconds()
        with phases.listening(lambda phase, marks=marks: marks.append((phase, phases.timed_seconds()))):  # type: ignore[misc]
            yield
        totals: dict[Any, float] = defaultdict(float)
        for (phase, start), (_, end) in pairwise([*(marks or [("forward", begun)]), (None, phases.timed_seconds())]):
            totals[phase] += (end - start) * 1000
        runs.append(dict(totals))
    return min(runs, key=lambda run: sum(run.values()))
