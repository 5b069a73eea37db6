"""`attnbench exec`, inside the script: it makes a row's changes, and checks the backend on each kind of call.

A backend alone gets the script's calls from the start. Any other row waits for two steps that run as they are written,
as in a ranking: they show the model, and the attention that is written out.
"""

import atexit
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from attnbench import numbers
from attnbench.attention import compat
from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept.dispatch import Route, observe_with, traced_graphs
from attnbench.attention.intercept.gradients import in_a_backward_pass
from attnbench.attention.intercept.written_out.in_graphs import left_in_graphs
from attnbench.attention.intercept.written_out.places import swap_at
from attnbench.changes import Changes
from attnbench.changes.adam import ADAM, UNREACHED_ADAM
from attnbench.changes.backend import BackendChange
from attnbench.changes.model import MODEL, UNREACHED_MODEL
from attnbench.config.schema import BACKEND, CellConfig
from attnbench.errors import InputError
from attnbench.loop.compile import allow_warm_starts
from attnbench.processes.messages import NO_OPTIMIZER
from attnbench.results.record import InputSize
from attnbench.script.habits import OwnCompiling, habits_of
from attnbench.script.refusals import make_the_call
from attnbench.script.step_ends import PASSES_WITHOUT_AN_UPDATE, StepEnds
from attnbench.source_lines import calling_line
from attnbench.user_code import run_file
from attnbench.verify.as_it_trains import CheckingRouter
from attnbench.verify.calls import idle_keys_of
from attnbench.workloads.written_out import Search

_UNCHANGED_STEPS, _STEPS_UNTIL_A_WARNING = 2, 10


def _say(text: str) -> None:
    print(f"attnbench exec: {text}", file=sys.stderr)


def _stop(reason: str) -> NoReturn:
    """A script's `except Exception` must not take this for a batch to skip."""
    raise SystemExit(f"attnbench exec: {reason}")


class _StoppingRouter(CheckingRouter):
    def stop(self, error: Exception) -> NoReturn:
        if isinstance(error, UnavailableError) and self.left and self.left.is_trying and not self.has_failed:
            raise error
        lacks_a_line = isinstance(error, UnavailableError) and not error.where
        _stop(f"at {calling_line()}, {error}" if lacks_a_line else str(error))


def make_changes(
    config: dict[str, Any], plugins: list[str], writes_out: bool | None, changing_sizes: list[list[int]]
) -> None:
    """`writes_out` says whether a ranking has found attention that is written out. It is None without one."""
    MODEL.changing_sizes = [InputSize(*size) for size in changing_sizes]
    try:
        for plugin in plugins:
            run_file(Path(plugin))
        _Training(CellConfig.model_validate(config), writes_out)
    except (InputError, ValueError, UnavailableError) as error:
        _stop(str(error))


class _Training:
    def __init__(self, config: CellConfig, writes_out: bool | None) -> None:
        self._config, self._writes_out, named = config, writes_out, Changes(config)
        backend = named.by_name[BACKEND]
        assert isinstance(backend, BackendChange)
        backend.router_kind = _StoppingRouter
        self._backend, self._router = backend, backend.router
        self._changes_more = len(named.by_name) > 1
        self._steps = self._passes = self._eager_calls = self._notes_told = 0
        self._has_made_all = self._has_updated_in_a_pass = False
        self._in_force = ""  # the changes in words, if there are more than a backend
        self._compiling, self._watching = OwnCompiling() if self._changes_more else None, ExitStack()
        named.apply_at_the_start()
        if writes_out is not None:
            allow_warm_starts()  # as in the ranking, or the code that it has kept would have other keys
        self._waits = self._changes_more or bool(writes_out)  # a flash kernel can only follow the change to bf16
        if self._waits:
            torch.compiler.set_stance("force_eager")
        else:
            backend.apply()
        if self._changes_more:
            self._watching.enter_context(MODEL.finding())
        self._ends, self._plan = StepEnds(self._after_update, self._backward), self._after_each_step()
        self._stepped, self._in_this_step = WeakSet[Optimizer](), WeakSet[Optimizer]()
        MODEL.before_a_call, ADAM.on_refusal = self._ends.in_a_forward_pass, self._stop_in_a_step
        observe_with(torch.compiler.disable(self._on_call))
        register_optimizer_step_pre_hook(torch.compiler.disable(lambda *_: self._check()))
        atexit.register(self._at_exit)

    def _after_each_step(self) -> Iterator[None]:
        if not self._waits:
            self._backend.apply()  # the script's own set-up may have undone it
        if self._router and self._may_write_out():
            torch.compiler.set_stance("force_eager")
            with (search := Search()):
                yield
            swap_at(found := search.places())
            if found and compat.graphs_compiled():
                torch.compiler.reset()
        else:
            yield
        self._watching.close()
        if compat.is_forced_eager():
            torch.compiler.set_stance("default")
        self._has_made_all = True
        if not self._changes_more:
            self._backend.apply()
            return
        changes = self._make_the_rest()
        while changes.wraps_the_model or "optimizer" in changes.by_name:
            changes = yield from self._as_long_as_they_are_reached(changes)

    def _may_write_out(self) -> bool:
        """Looking takes an uncompiled step, which a script that compiles its other calls may have no memory for."""
        if self._writes_out is not None:
            return self._writes_out
        return not compat.graphs_compiled() or not (traced_graphs or self._eager_calls)

    def _make_the_rest(self) -> Changes:
        assert self._compiling
        weights = (x for each in self._stepped for group in each.param_groups for x in group["params"])
        changes = Changes(self._config, habits_of(self._stepped, self._compiling.mode, next(weights).device))
        if changes.refusal:
            _stop(changes.refusal)
        changes.by_name[BACKEND] = self._backend
        changes.begin_turn()
        self._in_force = numbers.listed(changes.words_beyond())
        return changes

    def _as_long_as_they_are_reached(self, changes: Changes) -> Generator[None, None, Changes]:
        """A script can go on to another model, as in each fold of a cross-validation. That one gets them too."""
        began = MODEL.calls
        while True:
            calls = MODEL.calls
            for _ in range(_STEPS_UNTIL_A_WARNING):
                yield
            if "optimizer" in changes.by_name and not ADAM.calls:
                _stop(UNREACHED_ADAM)
            if changes.wraps_the_model and MODEL.calls == began:
                _stop(UNREACHED_MODEL)
            if changes.wraps_the_model and MODEL.calls == calls:
                break
        changes.end_turn()
        torch.compiler.set_stance("force_eager")
        self._stepped.clear()
        with MODEL.finding():
            yield
            yield
        torch.compiler.set_stance("default")
        return self._make_the_rest()

    def _stop_in_a_step(self, reason: str) -> NoReturn:
        atexit.unregister(self._at_exit)
        _stop(reason)

    def _check(self) -> None:
        if isinstance(self._router, CheckingRouter):
            self._router.check()

    def _on_call(self, route: Route, original: Callable[..., Any], arguments: Any, named: Any) -> Any:
        self._ends.in_a_forward_pass()
        self._eager_calls += self._has_made_all or not self._waits
        if self._compiling and not self._has_made_all:
            self._compiling.note_a_call()
        return make_the_call(route, original, arguments, named, lambda error: self._stop_in_a_step(str(error)))

    def _tell_of_left_calls(self) -> None:
        """Not before a backward pass is over, since that shows whether such a call was trained."""
        if self._router and self._router.left:
            for note in self._router.left.notes[self._notes_told :]:
                _say(note)
                self._notes_told += 1

    def _backward(self, make_the_pass: Callable[[], Any], outputs: Any) -> Any:
        self._check()
        self._passes += 1
        if self._waits and not self._steps and self._passes > PASSES_WITHOUT_AN_UPDATE:
            _stop(f"in {self._passes} backward passes, {NO_OPTIMIZER}")
        self._has_updated_in_a_pass = False
        gradients = make_the_pass()
        self._tell_of_left_calls()
        if self._has_updated_in_a_pass:  # its optimizers step in the gradients' hooks
            self._end_step()
        return gradients

    def _after_update(self, optimizer: Optimizer) -> None:
        self._stepped.add(optimizer)
        if in_a_backward_pass():
            self._has_updated_in_a_pass = True
        elif self._steps and optimizer not in self._in_this_step:  # a step has gone by when one of several comes again
            self._in_this_step.add(optimizer)
        else:
            self._in_this_step = WeakSet([optimizer])
            self._end_step()

    def _end_step(self) -> None:
        self._steps += 1
        try:
            next(self._plan, None)
        except (InputError, UnavailableError) as error:
            _stop(str(error))
        if self._steps == _STEPS_UNTIL_A_WARNING:
            self._warn_if_unused()
            if not self._changes_more:
                self._ends.stop_looking()

    def _at_exit(self) -> None:
        self._tell_of_left_calls()
        has_crashed = isinstance(getattr(sys, "last_value", None), Exception)
        if has_crashed and self._in_force:
            _say(f"the script has failed while it ran with {self._in_force}. Try it without, to see if that is why.")
        elif self._waits and 0 < self._steps <= _UNCHANGED_STEPS:
            _say("the script has ended within its first two steps, before all changes were made.")
        elif 0 < self._steps < _STEPS_UNTIL_A_WARNING:
            self._warn_if_unused()

    def _warn_if_unused(self) -> None:
        if not self._router:
            return
        if not self._eager_calls and not traced_graphs:
            _say(
                f"no attention call has reached {self._router.backend.name} in {self._steps} steps, so the script's "
                "attention stays as it is written. `attnbench run` on it says why."
            )
            return
        for where, why in left_in_graphs.items():
            _say(f"the attention at {where} stays as it is written in compiled code, since {why}.")
        for note in idle_keys_of(self._router.backend, self._router.calls_planned()):
            _say(note)
