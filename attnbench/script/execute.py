"""`attnbench exec`, inside the script: its calls go to one backend, which is checked on the first of each kind."""

import atexit
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from attnbench.attention.backend import Backend, Plan, UnavailableError
from attnbench.attention.check import WrongError, check_operator
from attnbench.attention.intercept.dispatch import Route, forward, observe_with, redirect_to, traced_graphs
from attnbench.attention.intercept.router import Router, Signature
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem
from attnbench.attention.registry import get_backend
from attnbench.errors import InputError
from attnbench.script.steps import wrap
from attnbench.source_lines import calling_line
from attnbench.user_code import run_file
from attnbench.verify.calls import idle_keys_of
from attnbench.verify.script import apart_from_the_script

_CHECKED_ROWS = 2  # the script's activations are in memory meanwhile
_STEPS_UNTIL_A_WARNING = 10


def _stop(reason: str) -> NoReturn:
    """A script's `except Exception` must not take this for a batch to skip."""
    raise SystemExit(f"attnbench exec: {reason}")


class _CheckingRouter(Router):
    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.unchecked: list[tuple[Problem, Lengths, str]] = []
        self._met: set[Problem] = set()

    def _plan(self, signature: Signature, lengths: Lengths) -> Plan:
        problem, tracing = self._problem(signature, lengths), torch._guards.TracingContext.try_get() is not None
        if problem in self._met:
            return super()._plan(signature, lengths)
        where = calling_line(torch._guards.TracingContext.extract_stack() if tracing else None)
        try:
            plan = super()._plan(signature, lengths)
        except UnavailableError as error:
            _stop(f"at {where}, {error}")
        self._met.add(problem)
        self.unchecked.append((problem, lengths, where))
        if not tracing:  # or it waits until the compiler is done, which is before any gradient is used
            self.check()
        return plan

    def check(self) -> None:
        while self.unchecked:
            problem, lengths, where = self.unchecked[0]
            few = lengths.take(slice(_CHECKED_ROWS))
            try:
                apart_from_the_script(problem.device, partial(check_operator, self.backend, problem, few))
            except WrongError as error:
                _stop(f"at {where}, {self.backend.name} is wrong: {error}")
            self.unchecked.pop(0)


class Execution:
    def __init__(self, name: str | dict[str, str], options: dict[str, Any], plugins: list[str]) -> None:
        try:
            for plugin in plugins:
                run_file(Path(plugin))
            self.router = _CheckingRouter(get_backend(name).with_options(**options))
        except (InputError, ValueError, UnavailableError) as error:
            _stop(str(error))
        self.steps = self.eager_calls = 0
        self.router.plan_while_tracing()
        redirect_to(self.router, self.router.backend.name)
        observe_with(torch.compiler.disable(self._on_call))
        wrap(torch.autograd, "backward", self._backward)
        register_optimizer_step_pre_hook(torch.compiler.disable(lambda *_: self.router.check()))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        atexit.register(self._at_exit)

    def _on_call(self, route: Route, original: Callable[..., Any], arguments: Any, named: Any) -> Any:
        self.eager_calls += 1
        if self.router.unchecked:  # the script has caught the stop
            self.router.check()
        try:
            return forward(route, original, arguments, named)
        except UnavailableError as error:
            _stop(f"at {calling_line()}, {error}")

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
