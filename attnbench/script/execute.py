"""`attnbench exec`, inside the script: it makes a row's changes, and checks the backend on each kind of call."""

import atexit
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from attnbench.attention import compat
from attnbench.attention.backend import Backend, Plan, UnavailableError
from attnbench.attention.check import WrongError, check_operator
from attnbench.attention.check.case import circumstances
from attnbench.attention.check.second_derivative import require_second_derivative
from attnbench.attention.intercept.dispatch import Route, forward, observe_with, traced_graphs
from attnbench.attention.intercept.gradients import in_a_backward_pass, when_differentiated
from attnbench.attention.intercept.router import Router, Signature
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Call, Problem
from attnbench.changes import Changes
from attnbench.changes.backend import BackendChange
from attnbench.config.schema import CellConfig
from attnbench.errors import InputError
from attnbench.script.apart import apart_from_the_script
from attnbench.script.recording import as_the_kernel_gets_it, first_tensor
from attnbench.script.steps import wrap
from attnbench.source_lines import calling_line
from attnbench.user_code import run_file
from attnbench.verify.calls import idle_keys_of
from attnbench.workloads.recorder import Recorder

_CHECKED_ROWS = 2  # the script's activations are in memory meanwhile
_STEPS_UNTIL_A_WARNING = 10


def _stop(reason: str) -> NoReturn:
    """A script's `except Exception` must not take this for a batch to skip."""
    raise SystemExit(f"attnbench exec: {reason}")


class _CheckingRouter(Router):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.unchecked: list[tuple[Call, str]] = []  # each with its line
        self.repeat_call: Callable[[Router], Any] | None = None  # while one is made that is not compiled
        self._met: dict[Problem, tuple[Call, str]] = {}
        self._is_differentiated_twice = False

    def _plan(self, signature: Signature, lengths: Lengths) -> Plan:
        problem, tracing = self._problem(signature, lengths), compat.is_tracing()
        if problem in self._met:
            return super()._plan(signature, lengths)
        where = calling_line(compat.tracing_stack() if tracing else None)
        try:
            plan = super()._plan(signature, lengths)
        except UnavailableError as error:
            _stop(f"at {where}, {error}")
        self._met[problem] = (self._with_its_strides(Call(problem, lengths)), where)
        self.unchecked.append(self._met[problem])
        if not tracing:  # or it waits until the compiler is done, which is before any gradient is used
            self.check()
        return plan

    def _with_its_strides(self, call: Call) -> Call:
        if not self.repeat_call or compat.inside_torch_func():  # their tensors hide the strides
            return call
        with compat.without_dispatch_modes(), torch.no_grad():
            calls = Recorder(Router(self.backend)).calls_in(self.repeat_call)
        return as_the_kernel_gets_it(next((x for x in calls if x.problem == call.problem), call), self.backend)

    def note_backward_pass(self, builds_a_graph: bool) -> None:
        if builds_a_graph and not self._is_differentiated_twice:
            self._is_differentiated_twice = True
            self.unchecked += [(replace(call, twice=True), where) for call, where in self._met.values()]

    def check(self) -> None:
        # On a GPU, the check's own backward pass would wait for ever for the thread that runs this one.
        while self.unchecked and not in_a_backward_pass():
            call, where = self.unchecked[0]
            try:
                apart_from_the_script(call.problem.device, partial(_check, self.backend, call))
            except WrongError as error:
                _stop(f"at {where}, {self.backend.name} is wrong: {error}")
            except UnavailableError as error:
                _stop(f"at {where}, {error}")
            self.unchecked.pop(0)


def _check(backend: Backend, call: Call) -> None:
    few = call.lengths.take(slice(_CHECKED_ROWS))
    if call.twice:
        require_second_derivative(backend, call.problem, few)
        return
    check_operator(backend, call.problem, few, strides=call.strides)
    # A whole training also evaluates, and many kernels take another path for that.
    with circumstances("without gradients"):
        check_operator(backend, replace(call.problem, backward=False), few, strides=call.strides)


def make_changes(config: dict[str, Any], plugins: list[str]) -> None:
    changes = Changes(CellConfig.model_validate(config))
    backend = changes.by_name["backend"]
    assert isinstance(backend, BackendChange)
    backend.router_kind = _CheckingRouter
    try:
        for plugin in plugins:
            run_file(Path(plugin))
        changes.apply_at_the_start()
        changes.begin_turn()
    except (InputError, ValueError, UnavailableError) as error:
        _stop(str(error))
    once_more = cache(changes.begin_turn)  # after the first step
    register_optimizer_step_post_hook(torch.compiler.disable(lambda *_: once_more()))
    if isinstance(backend.router, _CheckingRouter):
        _CheckedCalls(backend.router)


class _CheckedCalls:
    def __init__(self, router: _CheckingRouter) -> None:
        self.router, self.steps, self.eager_calls = router, 0, 0
        observe_with(torch.compiler.disable(self._on_call))
        wrap(torch.autograd, "backward", self._backward)
        register_optimizer_step_pre_hook(torch.compiler.disable(lambda *_: self.router.check()))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        atexit.register(self._at_exit)

    def _on_call(self, route: Route, original: Callable[..., Any], arguments: Any, named: Any) -> Any:
        self.eager_calls += 1
        if self.router.unchecked:  # the script has caught the stop
            self.router.check()
        self.router.repeat_call = lambda router: route(router, *arguments, **named)
        try:
            output = forward(route, original, arguments, named)
        except UnavailableError as error:
            _stop(f"at {calling_line()}, {error}")
        finally:
            self.router.repeat_call = None
        when_differentiated(first_tensor(output), self.router.note_backward_pass)
        return output

    def _backward(self, backward: Callable[..., None], *arguments: Any, **named: Any) -> None:
        self.router.check()
        backward(*arguments, **named)

    def _after_step(self, *_: Any) -> None:
        self.steps += 1
        if self.steps == _STEPS_UNTIL_A_WARNING:
            self._warn_if_unused()

    def _at_exit(self) -> None:
        if 0 < self.steps < _STEPS_UNTIL_A_WARNING:
            self._warn_if_unused()

    def _warn_if_unused(self) -> None:
        if not self.eager_calls and not traced_graphs:
            print(
                f"attnbench exec: no attention call has reached {self.router.backend.name} in {self.steps} steps, so "
                "the script trains as it is written. `attnbench run` on it says why.",
                file=sys.stderr,
            )
            return
        for note in idle_keys_of(self.router.backend, self.router.calls_planned()):
            print(f"attnbench exec: {note}", file=sys.stderr)
