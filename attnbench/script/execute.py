"""`attnbench exec`, inside the script: it makes a row's changes, and checks the backend on each kind of call."""

import atexit
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept.dispatch import Route, forward, observe_with, traced_graphs
from attnbench.changes import Changes
from attnbench.changes.backend import BackendChange
from attnbench.config.schema import CellConfig
from attnbench.errors import InputError
from attnbench.script.wrapping import wrap
from attnbench.source_lines import calling_line
from attnbench.user_code import run_file
from attnbench.verify.as_it_trains import CheckingRouter
from attnbench.verify.calls import idle_keys_of

_STEPS_UNTIL_A_WARNING = 10


def _stop(reason: str) -> NoReturn:
    """A script's `except Exception` must not take this for a batch to skip."""
    raise SystemExit(f"attnbench exec: {reason}")


class _StoppingRouter(CheckingRouter):
    def stop(self, error: Exception) -> NoReturn:
        lacks_a_line = isinstance(error, UnavailableError) and not error.where
        _stop(f"at {calling_line()}, {error}" if lacks_a_line else str(error))


def make_changes(config: dict[str, Any], plugins: list[str]) -> None:
    changes = Changes(CellConfig.model_validate(config))
    backend = changes.by_name["backend"]
    assert isinstance(backend, BackendChange)
    backend.router_kind = _StoppingRouter
    try:
        for plugin in plugins:
            run_file(Path(plugin))
        changes.apply_at_the_start()
        changes.begin_turn()
    except (InputError, ValueError, UnavailableError) as error:
        _stop(str(error))
    once_more = cache(changes.begin_turn)  # after the first step
    register_optimizer_step_post_hook(torch.compiler.disable(lambda *_: once_more()))
    if isinstance(backend.router, CheckingRouter):
        _CheckedCalls(backend.router)


class _CheckedCalls:
    def __init__(self, router: CheckingRouter) -> None:
        self.router, self.steps, self.eager_calls = router, 0, 0
        observe_with(torch.compiler.disable(self._on_call))
        wrap(torch.autograd, "backward", self._backward)
        register_optimizer_step_pre_hook(torch.compiler.disable(lambda *_: self.router.check()))
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        atexit.register(self._at_exit)

    def _on_call(self, route: Route, original: Callable[..., Any], arguments: Any, named: Any) -> Any:
        self.eager_calls += 1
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
