"""For `best`: how long one backend takes for each kind of a workload's calls, if it computes them rightly."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch

from attnbench.attention.backend import UnavailableError
from attnbench.attention.check.case import WrongError
from attnbench.attention.registry import get_backend
from attnbench.config.schema import CompileSettings
from attnbench.loop.tuning import tuning_lock
from attnbench.processes.messages import CandidateJob, CellJob
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.results.ranking import partition
from attnbench.verify.calls import CallCheck
from attnbench.workloads.base import Workload


def time_kinds(job: CandidateJob, make_workload: Callable[[CellJob], Workload]) -> dict[str, float | None]:
    """Give each kind its milliseconds in a step, or None. Only a time that could win has passed the check."""
    candidate = get_backend(job.candidate)
    candidate.load()
    if torch.device(job.workplace.device).type not in candidate.limits.supports:
        return {}
    workload = make_workload(job)
    kinds = partition(workload.attention_calls(), lambda call: call.problem.kind)
    workload.backend, timers = candidate.with_options(), {}
    workload.backend.under_cuda_graphs = workload.config.compile.cuda_graphs
    for kind, calls in kinds.items():
        with suppress(UnavailableError):
            for call in calls:
                workload.backend.require(call.problem)
            # Another order has other strides, and costs time that the model would also pay.
            kinds[kind] = calls = [replace(call, strides=(), packed=False) for call in calls]
            timers[kind] = AttentionTimer(workload, calls)
    found: dict[str, float | None] = dict.fromkeys(kinds)
    assert job.workplace.cache
    with tuning_lock(job.workplace.cache):  # candidates compile side by side, and are timed in turn
        fastest = json.loads(job.fastest.read_text())
        for kind, timer in timers.items():
            with suppress(WrongError):
                if times := timer.measure():
                    ms = times["attention_by_kind_ms"][kind]
                    if ms <= fastest.get(kind, ms):  # or else it will not be chosen, and checking takes seconds
                        CallCheck(workload, CompileSettings()).check(kinds[kind])
                        fastest[kind] = ms
                    found[kind] = ms
        job.fastest.write_text(json.dumps(fastest))
        torch.cuda.empty_cache()
    if job.in_company and any(timer.out_of_memory for timer in timers.values()):
        raise torch.OutOfMemoryError("out of memory beside other candidates")
    return found
