"""Attention's part of a step: the operator by itself, as the model calls it, times the number of calls.

Inside a compiled model it cannot be told apart, since the compiler fuses across its edges.
"""

import math
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnbench.attention.backend import Plan, attend, attend_in_order
from attnbench.attention.check.case import Case, differentiate, step_arguments
from attnbench.attention.problem import Call
from attnbench.host import seconds_without_a_core
from attnbench.loop import phases
from attnbench.loop.compile import compiled, many_graphs, without_cuda_graphs
from attnbench.processes.messages import AttentionAlone
from attnbench.profiling.kernels import families
from attnbench.profiling.trace import clocked, traced
from attnbench.results.ranking import partition
from attnbench.results.record import Phase
from attnbench.workloads.base import Term, Workload

_REPEATS = 3
_PASSES: tuple[Phase, ...] = ("forward", "backward")
_SCATTER = 1.25
_WAITING_SHARE = 0.2  # one of two threads on a core waits half of the time
_PATIENCE_SECONDS = 5.0


Step = Callable[[], None]
Result = TypeVar("Result")


class AttentionTimer:
    """Times a workload's attention calls alone. It compiles when it is made, and holds no memory until it measures."""

    def __init__(self, workload: Workload, calls: list[Call] | None = None) -> None:
        """By default it takes the calls of a typical forward pass."""
        self.workload = workload
        self._terms: list[Term] = []
        self._unswapped: list[Term] = []
        self.failure: str | None = None
        self.out_of_memory = False
        self._disturbed_seconds = 0.0
        if workload.needs_second_derivative:
            self.failure = "the training takes its second derivative, which is only timed in the whole step"
            return
        with self._ignoring_failures():
            self._compile(workload.attention_calls() if calls is None else calls)

    @property
    def _cores_are_taken(self) -> bool:
        return self._disturbed_seconds > _PATIENCE_SECONDS

    @contextmanager
    def _ignoring_failures(self) -> Iterator[None]:
        """If timing attention alone fails, as by running out of memory, note that and keep the row."""
        try:
            with many_graphs():
                yield
        except Exception as error:
            traceback.print_exc()
            self.out_of_memory = isinstance(error, torch.OutOfMemoryError)
            self.failure = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]!a}"

    def _compile(self, calls: list[Call]) -> None:
        workload = self.workload
        for each in workload.unswapped():
            if each.shapes:
                self._unswapped.append(Term(partial(self._written_out, each.shapes), each.event.count))
        self._terms += workload.own_attention()
        for call in calls:
            if not call.shares_plan:
                self._add(self._whole_call, call, attend_in_order, call.count)
            elif call.count > 1 and "bias" in call.problem.features:
                self._add(self._binding, call, _bind, 1)
                self._add(self._bound_call, call, _attend_bound, call.count)
            else:
                self._add(self._whole_call, call, attend, call.count)
        if workload.device.type == "cuda":
            torch.cuda.empty_cache()

    def _add(self, make_step: Callable[[Case, Call, Any], Step], call: Call, function: Any, count: float) -> None:
        # A CUDA graph of its own would copy q, k and v in, which the model's does not.
        function, backend = compiled(function, without_cuda_graphs(self.workload.config.compile)), self.workload.backend

        def make() -> Step:
            return make_step(Case(backend, call.problem, call.lengths, call.strides), call, function)

        make()()
        self._terms.append(Term(make, count, call.problem.backward, call.problem.kind))

    def measure(self) -> dict[str, Any]:
        """Return attention's milliseconds in one step, as fields of `Profile`."""
        if not self._terms or self.failure:
            return {}
        with self._ignoring_failures():
            by_kind = {kind: self._sum(terms) for kind, terms in partition(self._terms, lambda x: x.kind).items()}
            known = self._unswapped and len(self._unswapped) == len(self.workload.unswapped())
            return {
                "attention_forward_ms": sum(forward for forward, _ in by_kind.values()),
                "attention_backward_ms": sum(backward for _, backward in by_kind.values()),
                "attention_by_kind_ms": {kind: sum(both) for kind, both in by_kind.items() if kind},
                "not_swapped_ms": sum(self._sum(self._unswapped)) if known else None,
            }
        return {}

    def alone(self) -> AttentionAlone | None:
        """Give the least of a few times, since a neighbour may disturb one, and what else tells two backends apart."""
        device, kernels, launch_ms = self.workload.device, set[str](), 0.0
        times = [self.measure() for _ in range(_REPEATS)]
        if not all(times) or self._cores_are_taken:
            return None
        with many_graphs():
            for make, count, *_ in self._terms:
                step = make()
                launch_ms += count * sum(_run(clocked(_REPEATS), step).values()) if device.type == "cuda" else 0
                ran = families(_run(traced(device, 1), step).kernels)
                kernels.update(name for family, names in ran.items() if not family.fallback for name in names)
        ms = min(each["attention_forward_ms"] + each["attention_backward_ms"] for each in times)
        return AttentionAlone(ms, launch_ms, frozenset(kernels))

    def measure_within(self, phases_ms: Mapping[Phase, float]) -> dict[str, Any]:
        """Measure, and on CPU try again if attention took longer than its whole pass, as when other jobs disturb it."""
        if self.workload.device.type == "cuda" or self.workload.config.op:
            return self.measure()
        for _ in range(_REPEATS):
            times = self.measure()
            if self._cores_are_taken:
                self.failure = "other work kept taking the cores"
                return {}
            if all(times.get(f"attention_{x}_ms", 0) <= _SCATTER * phases_ms.get(x, math.inf) for x in _PASSES):
                return times
        self.failure = "alone, it took longer than the whole model"
        return {}

    def _sum(self, terms: list[Term]) -> tuple[float, float]:
        device, train = self.workload.device, self.workload.config.train
        forward = backward = 0.0
        for make, count, trains, _ in terms:
            step = make()
            step()
            on_gpu = device.type == "cuda"
            times = _run(traced(device, _REPEATS), step).phases_ms if on_gpu else self._on_free_cores(step)
            forward += count * train.accumulate * times.get("forward", 0.0)
            repeated = times.get("forward", 0.0) if train.checkpointing and trains else 0.0
            backward += count * train.accumulate * (times.get("backward", 0.0) + repeated)
        return forward, backward

    def _on_free_cores(self, step: Step) -> dict[Phase, float]:
        """Linux can leave two OpenMP threads on one core for a second or so, even on an idle machine.

        Each spins while it waits for the other, and a small operator then takes a hundred times as long.
        """
        while True:
            began, waited = phases.timed_seconds(), seconds_without_a_core()
            times = _run(clocked(_REPEATS), step)
            seconds, waited = phases.timed_seconds() - began, seconds_without_a_core() - waited
            if torch.get_num_threads() == 1 or waited <= _WAITING_SHARE * seconds:
                return times
            self._disturbed_seconds += seconds
            if self._cores_are_taken:
                return times

    def _whole_call(self, case: Case, call: Call, function: Callable[..., Tensor]) -> Step:
        arguments, gradient = step_arguments(case, in_order=call.shares_plan or bool(call.strides))
        backward = partial(differentiate, arguments=arguments, gradient=gradient)
        return self._step(function, arguments, backward if call.problem.backward else lambda output: None)

    def _binding(self, case: Case, call: Call, function: Callable[..., Tensor]) -> Step:
        """Make a step that binds a trained operand, such as T5's bias, which all layers then share."""
        inputs = case.random_inputs()
        arguments: dict[str, Any] = {"plan": case.plan, **inputs.operands, **case.trained_operands(inputs)}
        leaves = [x for x in arguments.values() if isinstance(x, Tensor) and x.requires_grad]
        gradients = [torch.zeros_like(x) for x in _bind(**arguments)]
        return self._step(function, arguments, lambda bound: torch.autograd.grad(bound, leaves, gradients))

    def _bound_call(self, case: Case, call: Call, function: Callable[..., Tensor]) -> Step:
        arguments, gradient = step_arguments(case)
        with torch.no_grad():
            plan = case.plan.bind(**{each.name: arguments[each.name] for each in call.problem.pattern.operands})
        shared = {name: getattr(plan, name).detach().requires_grad_(call.problem.backward) for name in _trained(plan)}
        tensors = {name: arguments[name] for name in "qkv"}

        def backward(output: Tensor) -> None:
            # The shared gradients add up, as they do over the layers of a model.
            output.backward(gradient.to(output.dtype))
            for x in tensors.values():
                x.grad = None

        return self._step(function, {"plan": plan, **tensors, **shared}, backward)

    def _written_out(self, shapes: tuple[tuple[int, ...], ...]) -> Step:
        workload = self.workload
        made = {"device": workload.device, "dtype": workload.precision.compute, "requires_grad": workload.backward}
        tensors = {name: torch.randn(shape, **made) for name, shape in zip("qkv", shapes, strict=True)}  # type: ignore[call-overload]
        gradient = torch.randn(*shapes[0][:2], shapes[2][2], device=workload.device)
        return self._step(
            lambda q, k, v: (q @ k * 0.1).softmax(-1) @ v,
            tensors,
            partial(differentiate, arguments=tensors, gradient=gradient),
        )

    def _step(self, function: Callable[..., Any], arguments: dict[str, Any], backward: Callable[[Any], Any]) -> Step:
        workload = self.workload

        def step() -> None:
            phases.begin("forward")
            with torch.set_grad_enabled(workload.backward), workload.precision.autocast(workload.device):
                output = function(**arguments)
            if workload.backward:
                phases.begin("backward")
                backward(output)

        return step


def _run(timer: Generator[None, None, Result], step: Step) -> Result:
    """Make a step for each `yield` of the timer."""
    try:
        while True:
            next(timer)
            step()
    except StopIteration as stop:
        result: Result = stop.value
        return result


def _trained(plan: Plan) -> list[str]:
    return [operand.name for operand in plan.pattern.operands if operand.trained]


def _bind(plan: Plan, **operands: Tensor) -> list[Tensor]:
    bound = plan.bind(**operands)
    return [getattr(bound, name) for name in _trained(plan)]


def _attend_bound(q: Tensor, k: Tensor, v: Tensor, plan: Plan, **bound: Any) -> Tensor:
    return plan.backend.call(q, k, v, replace(plan, **bound))
