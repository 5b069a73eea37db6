"""Checks a backend inside somebody's training, under `exec` and `use`, whenever it is called in a new way.

Before an eager call, `watch` asks whether the call is new:
- A first call, a new batch size and a new layout or set of trained inputs are checked on all rows.
- A new longest or shortest length, and a new remainder of the length by 16, are checked on one row.
- A new scale, dropout or cap is checked as it is planned, and under a schedule ever more seldom.

A hook on the call's output then sees how the gradient lies, and whether a second backward pass comes. Those checks wait
until the backward pass is over, and run before the optimizer's update.

Compiled code shows its shapes only as each graph is made. One that takes any length is checked on all 16 remainders.
"""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from traceback import StackSummary, extract_stack
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from attnbench.attention import compat
from attnbench.attention.backend import Backend, Plan, UnavailableError
from attnbench.attention.check import Case, WrongError, check_case
from attnbench.attention.check.case import circumstances
from attnbench.attention.check.second_derivative import require_second_derivative
from attnbench.attention.check.tolerance import check_values
from attnbench.attention.intercept.gradients import in_a_backward_pass, is_outside_training, when_differentiated
from attnbench.attention.intercept.kept_plans import Signature
from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.schedules import without_numbers
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Call, Problem, Use
from attnbench.source_lines import calling_line
from attnbench.verify.apart import apart_from_the_script
from attnbench.verify.calls import as_the_kernel_gets_it

_FEW_ROWS = 2  # for the dearer parts of a first check
_ROWS_OF_A_GRAPH = 4  # its check comes when the training's activations take the most memory
_TILE = 16
_GROWTH_WITHOUT_GRADIENTS = 1.25  # or sampling would be checked at every token


class _Due(NamedTuple):
    call: Call
    where: str
    is_first: bool


@dataclass
class _Met:
    """What one problem has been checked with, whatever its numbers."""

    ways: set[Hashable] = field(default_factory=set)  # batch sizes and layouts
    remainders: set[tuple[str, int]] = field(default_factory=set)
    extremes: dict[str, tuple[int, int]] = field(default_factory=dict)

    def has_new_lengths(self, lengths: Lengths, growth: float) -> bool:
        is_new = False
        for side, length in (("queries", lengths.width), ("keys", lengths.keys)):
            shortest, longest = self.extremes.get(side, (length, length))
            if length < shortest or length > growth * longest or (side, length % _TILE) not in self.remainders:
                self.extremes[side], is_new = (min(shortest, length), max(longest, length)), True
                self.remainders.add((side, length % _TILE))
        return is_new

    def has_a_new_way(self, call: Call) -> bool:
        layouts = (*call.strides, call.use.gradient_strides or ())
        orders = tuple(tuple(sorted(range(len(strides)), key=strides.__getitem__)) for strides in layouts)
        way = (len(call.lengths.rows), orders, tuple(map(bool, call.use.offsets)), call.use.trained, call.use.repeated)
        is_new = (way, call.twice) not in self.ways
        self.ways.add((way, call.twice))
        return is_new


class CheckingRouter(Router):
    def stop(self, error: WrongError | UnavailableError) -> NoReturn:
        """End the training."""
        raise error from None

    def switch(self, backend: Backend) -> None:
        super().switch(backend)
        self.has_failed = False
        self._due: list[_Due] = []
        self._met: dict[Problem, _Met] = {}
        # These spare a call that is just like an earlier one all further thought.
        self._lines: dict[Hashable, str] = {}
        self._seen: set[Hashable] = set()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def watch(
        self, qkv: tuple[Tensor, ...], signature: Signature, lengths: Callable[[], Lengths], run: Callable[[], Tensor]
    ) -> Tensor:
        if compat.inside_torch_func():  # its tensors hide their layout
            return run()
        trains = torch.is_grad_enabled() or not is_outside_training()
        strides, use = tuple(x.stride() for x in qkv), Use.of(*qkv)
        key = (without_numbers(signature), trains, qkv[0].shape, qkv[1].shape, strides, use.offsets, use.trained)

        def consider(use: Use, *, twice: bool = False) -> None:
            if (known := (key, use.gradient_strides, use.repeated, twice)) not in self._seen:
                self._seen.add(known)
                problem = replace(self._problem(signature, own := lengths()), backward=trains)
                self._consider(Call(problem, own, strides, twice=twice, use=use), self._lines[key])

        def note_backward_pass(gradient: Tensor, earlier_passes: int) -> None:
            consider(use.after(gradient, earlier_passes), twice=torch.is_grad_enabled())

        if key not in self._lines:
            self._lines[key] = calling_line()
            consider(use)
        self.check()
        output = run()
        when_differentiated(output, note_backward_pass)
        return output

    def _consider(self, call: Call, where: str) -> None:
        is_first = (alike := call.problem.without_numbers()) not in self._met
        met = self._met.setdefault(alike, _Met())
        has_new_lengths = met.has_new_lengths(call.lengths, 1 if call.problem.backward else _GROWTH_WITHOUT_GRADIENTS)
        if met.has_a_new_way(call):
            self._due.append(_Due(call, where, is_first))
        elif has_new_lengths:
            self._due.append(_Due(replace(call, lengths=call.lengths.take(slice(1))), where, is_first))

    def watch_graph(self, signature: Signature, lengths: Lengths, *, is_dynamic: bool) -> None:
        problem, where = self._problem(signature, lengths), _line_being_traced()
        rows = min(len(lengths.rows), _ROWS_OF_A_GRAPH)
        any_length = is_dynamic and not signature.cross and not signature.pattern.neighborhood
        for less in range(min(_TILE, lengths.width) if any_length else 1):
            shorter = Lengths.fixed(rows, lengths.width - less, lengths.keys - less)
            packed = lengths.batching == "packed"
            self._consider(Call(problem, Lengths.two_documents(shorter.width) if packed else shorter), where)

    def watch_numbers(self, call: Call) -> None:
        tracing = compat.is_tracing()
        where = _line_being_traced() if tracing else calling_line()
        self._due.append(_Due(replace(call, lengths=call.lengths.take(slice(_FEW_ROWS))), where, is_first=True))
        if not tracing:
            self.check()

    def _plan(self, signature: Signature, lengths: Lengths) -> Plan:
        """Compiled code is not watched, so its calls are checked as they are planned."""
        problem, tracing = self._problem(signature, lengths), compat.is_tracing()
        if (alike := problem.without_numbers()) in self._met or replace(alike, backward=False) in self._met:
            return super()._plan(signature, lengths)
        where = _line_being_traced() if tracing else calling_line()
        try:
            plan = super()._plan(signature, lengths)
        except UnavailableError as error:
            self.stop(error.at(where))
        self._consider(Call(problem, lengths.take(slice(_ROWS_OF_A_GRAPH))), where)
        if not tracing:  # or it waits until the compiler is done, which is before any gradient is used
            self.check()
        return plan

    def check(self) -> None:
        """Run the checks that are due. One that fails stays due, in case the training catches the stop."""
        # On a GPU, the check's own backward pass would wait for ever for the thread that runs this one.
        while self._due and not in_a_backward_pass():
            call, where, is_first = self._due[0]
            try:
                apart_from_the_script(call.problem.device, partial(_check, self.backend, call, is_first=is_first))
            except WrongError as error:
                self.has_failed = True
                self.stop(WrongError(f"at {where}, {self.backend.name} is wrong: {error}"))
            except UnavailableError as error:
                self.has_failed = call.twice
                if not call.twice:  # such a call fails by itself whenever it comes again
                    self._due.pop(0)
                self.stop(error.at(where))
            self._due.pop(0)


def _line_being_traced() -> str:
    """Under `torch.compile(flex_attention)` no traced line is the script's, so the lines that run come first."""
    return calling_line(StackSummary.from_list([*extract_stack(), *compat.tracing_stack()]))


def _check(backend: Backend, call: Call, *, is_first: bool) -> None:
    backend.require(call.problem)
    call = as_the_kernel_gets_it(call, backend)
    few = call.lengths.take(slice(_FEW_ROWS))
    if call.twice:
        require_second_derivative(backend, call.problem, few)
        return
    if is_first:
        # Many kernels take another path without gradients. Whichever comes first, compiled code may take the other.
        for trains in (True, False):
            with nullcontext() if trains else circumstances("without gradients"):
                check_case(Case(backend, replace(call.problem, backward=trains), few, call.strides))
    shape = f"{len(call.lengths.rows)} × {call.lengths.width}"
    with circumstances(f"on {shape} tokens" if call.problem.backward else f"on {shape} tokens without gradients"):
        case = Case(backend, call.problem, call.lengths, call.strides)
        check_values(case.without_dropout().used(call.use))
