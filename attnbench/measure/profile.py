"""Profiles a few steps after a trial's window has closed, in the process that was timed."""

from collections.abc import Generator
from itertools import accumulate

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from attnbench.measure.jobs import Profiled
from attnbench.measure.kernels import families, family_of, short_name
from attnbench.measure.timer import synchronize
from attnbench.results.record import Memory

_STEPS = 2


def profile_steps(device: torch.device, parts: Memory) -> Generator[None, None, Profiled]:
    on_gpu = device.type == "cuda"
    with profile(
        activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], profile_memory=not on_gpu
    ) as run:
        for _ in range(_STEPS):
            yield
        synchronize(device)
    assert run.profiler
    events = run.profiler.kineto_results.events()
    names = {event.name() for event in events if not on_gpu or event.device_type() == DeviceType.CUDA}
    attention = [name for name in names if family_of(name)]
    memory = None
    if not on_gpu:
        changes = sorted((event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]")
        rise = max(accumulate(change for _, change in changes), default=0)
        memory = parts.model_copy(update={"peak_bytes": parts.peak_bytes + rise})
    return Profiled(sorted(set(map(short_name, attention))), " + ".join(families(attention)) or None, memory)
