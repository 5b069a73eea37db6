"""The operator check on a workload's own calls: before it is timed, and again on the batches that it was timed on."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Backend
from attnbench.attention.backends.mix import Mix
from attnbench.attention.catalog import DEFAULT
from attnbench.attention.check import check_case
from attnbench.attention.check.case import Case, Operator, WrongError, circumstances
from attnbench.attention.check.dropout import replays_its_dropout, shared_draws
from attnbench.attention.check.hostile import fragilities
from attnbench.attention.check.second_derivative import require_second_derivative
from attnbench.attention.layout.order import Gathered
from attnbench.attention.problem import Call, Problem
from attnbench.attention.registry import known_backends
from attnbench.config.schema import CompileSettings
from attnbench.loop.compile import compiled, many_graphs, without_cuda_graphs
from attnbench.results.record import Remark
from attnbench.workloads.base import Workload


class CallCheck:
    def __init__(self, workload: Workload, settings: CompileSettings) -> None:
        self.workload, self.settings = workload, settings
        self.backend = copy(workload.backend)
        self.backend.under_cuda_graphs = settings.cuda_graphs
        self._seeds = count()

    def case(self, call: Call) -> Case:
        generator = torch.Generator(call.problem.device).manual_seed(next(self._seeds))
        return Case(self.backend, call.problem, call.lengths, call.strides, self._wrap, generator, call.packed)

    def _wrap(self, operator: Operator) -> Operator:
        function = compiled(operator, self.settings)

        def wrapped(*arguments: Any, **operands: Any) -> Tensor:
            if self.settings.cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            with self.workload.precision.autocast(self.workload.device), many_graphs():
                return function(*arguments, **operands)

        return wrapped

    def check(self, calls: Iterable[Call], *, sharp: bool = True) -> float | None:
        """Return the largest error as a share of its tolerance, or raise WrongError. None is for no calls."""
        calls = list(calls)
        for call in calls:
            if call.twice:
                require_second_derivative(self.backend, call.problem, call.lengths)
        # The second pass meets CUDA graphs that are replayed, no longer recorded.
        passes = [sharp, False] if self.settings.cuda_graphs else [sharp]
        return max((self._check_one(call, sharp=each) for call in calls for each in passes), default=None)

    def _check_one(self, call: Call, *, sharp: bool) -> float:
        is_frozen = self.workload.backward and not call.problem.backward
        with circumstances("without gradients") if is_frozen else nullcontext():
            # Compiled code gives its saved tensors away in a backward pass, unless it was compiled for a second one.
            use = replace(call.use, repeated=False) if self.settings.enabled else call.use
            return check_case(self.case(call), sharp=sharp, use=use)

    def fragilities(self, calls: Iterable[Call]) -> list[str]:
        """Name the hostile inputs that it fails on, and an odd dropout. Raise WrongError if that hurts this cell."""
        found = []
        for case in map(self.case, calls):
            found += fragilities(case)
            if case.problem.pattern.dropout and (shared := shared_draws(case)):
                found.append(shared)
            if case.problem.pattern.dropout and not replays_its_dropout(case):
                fault = "its dropout does not follow torch's random state, so checkpointing recomputes other weights"
                if self.workload.config.train.checkpointing:
                    raise WrongError(fault)
                found.append(fault)
        return list(dict.fromkeys(found))


class CheckAfterWindow:
    """Checks a backend again after it was timed: its state can go stale, or a later batch can break it."""

    def __init__(self, workload: Workload, *, first: bool) -> None:
        """The first trial is checked in full. Later ones differ only in their batches' extremes."""
        data = workload.config.data
        self.workload, self.first = workload, first
        self.is_due = first or data.batching != "fixed" or data.own
        self.checker = CallCheck(workload, without_cuda_graphs(workload.config.compile))

    def warm_up(self) -> None:
        """Load the compiled operator now, beside the other trials, and not while the device waits for it."""
        for call in self.workload.attention_calls() if self.is_due else ():
            case = self.checker.case(call)
            # Once the check has passed, an error here is news only if it is still there after the window.
            with suppress(WrongError):
                case.candidate(case.random_inputs())

    def run(self) -> None:
        if not self.is_due:
            return
        device = self.workload.device
        if device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(1.0, device)  # `memory_limit` is for the training alone
        served = self.workload.calls_just_served()
        chosen = [why for why in served if self.first or why in ("longest", "most")]
        calls = dict.fromkeys(call for why in chosen for call in served[why])
        with circumstances("on a batch that it has just trained on"):
            self.checker.check(calls, sharp=self.first)


def as_the_kernel_gets_it(call: Call, backend: Backend) -> Call:
    """Tokens that are put into another order lose the training's layout."""
    reordered = call.lengths.of_keys.batching != "fixed" or isinstance(
        backend.order(call.problem, call.lengths), Gathered
    )
    return replace(call, strides=(), use=call.use.in_another_order()) if reordered else call


def remarks_on(backend: Backend, calls: list[Call]) -> list[Remark]:
    """What sets this backend's row apart from the others, beyond its kernel."""
    remarks: list[Remark] = []
    for call in calls:
        padded = call.problem.batching == "padded" and call.shares_plan
        if padded and isinstance(backend.order(call.problem, call.lengths), Gathered):
            remarks.append("unpadded")
        if backend.computes_in_fp32 and call.problem.half:
            remarks.append("in fp32")
        if call.bounds == "mask":
            remarks.append("mask as pattern")
    return list(dict.fromkeys(remarks))


def rivals_for(problems: list[Problem]) -> dict[str, list[str]]:
    """The backends that often win and whose limits let them run this here, each with its kernel families."""
    return {
        backend.name: [kernels.family for kernels in backend.kernels or ()]
        for backend in known_backends()
        if backend.often_fastest
        and problems
        and not any(backend.limits.refuse_anywhere(x) or backend.limits.refuse_here(x) for x in problems)
    }


def idle_keys_of(backend: Backend, calls: list[Call]) -> list[str]:
    """Note the features in a mix that no call has."""
    if not isinstance(backend, Mix):
        return []
    idle = backend.members.keys() - {DEFAULT, *(backend.key_for(call.problem) for call in calls)}
    kinds = ", ".join(dict.fromkeys(call.problem.kind for call in calls))
    return [f"In {backend.name}, no call goes to `{key}`. The calls are: {kinds}." for key in sorted(idle)]
