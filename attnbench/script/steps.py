"""Follows a script's training from inside, and hands control to attnbench between two steps.

The script runs its own loop. Hooks on its loader, its backward passes and its optimizers see one step go by:

    batch = next(loader)    `_load` adds the wait to `loader_seconds`
    loss = model(batch)     each attention call that is not compiled goes to `on_call`
    loss.backward()         `_backward` counts the pass
    optimizer.step()        `_after_update` asks `ends_a_step`, and if so resumes the generator `steps`

`step_ends.py` finds the passes and updates, also in a script that has no optimizer.

So in `steps`, each `yield` lets the script make one step, as it does for a model in `timing/timer.py`.
"""

import atexit
import os
import sys
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from attnbench.attention import compat
from attnbench.attention.intercept.dispatch import Route, observe_with
from attnbench.attention.intercept.gradients import in_a_backward_pass, is_outside_training
from attnbench.attention.intercept.written_out import places
from attnbench.changes.model import MODEL, Root
from attnbench.loop import phases
from attnbench.loop.ranks import Ranks
from attnbench.nested import shapes_in
from attnbench.numbers import counted
from attnbench.processes.launchers import Rank
from attnbench.processes.messages import NO_OPTIMIZER, Ended, Failed
from attnbench.processes.worker import failure_of
from attnbench.script import channel
from attnbench.script.channel import Stopped
from attnbench.script.loaders import Loaders
from attnbench.script.step_ends import PASSES_WITHOUT_AN_UPDATE, StepEnds
from attnbench.script.wrapping import wrap

_MOST_REPEATED_UPDATES = 200  # in one step
_OPTIMIZER_HAS_STOPPED = (
    f"one of the script's optimizers has stood still for {_MOST_REPEATED_UPDATES} updates of another, and a step ends "
    "only when all have stepped. Make the script begin in the phase of its training that you want to rank"
)


def failure_in_the_script(error: BaseException) -> Failed:
    failure = failure_of(error)
    if not isinstance(failure, Failed):
        return Failed("crashed", failure.message)
    return replace(failure, advice=None) if failure.status == "oom" else failure  # that advice names a model's keys


class StepHooks(ABC):
    """`torch.compile` is off until a subclass switches it on again."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.step = 0  # how many have ended
        self.step_began = time.perf_counter()
        self.backward_passes = 0
        self.passes_a_step = 1
        self.loader_seconds, self.loaders = 0.0, Loaders()
        self.last_loss: Tensor | None = None
        self.non_training_events = 0  # in this step: saves, switches to eval mode and skipped updates
        self._ends = StepEnds(self._after_update, self._backward)
        self.optimizers = self._ends.optimizers
        self.stepped: list[Optimizer] = []  # in this step, as often as each did
        self.ranks = Ranks()
        self._passes_before = self._open_loaders = 0
        self.before_backward: Callable[[Any], None] = lambda outputs: None
        self._first_step = ExitStack()
        self._first_step.enter_context(MODEL.finding())
        self._steps = self.steps()
        self._hook_in()
        torch.compiler.set_stance("force_eager")

    @abstractmethod
    def steps(self) -> Generator[None, None, None]:
        """This generator starts when the first step has ended. When it returns, the script is stopped."""

    @abstractmethod
    def ends_a_step(self) -> bool:
        """Whether the optimizers in `stepped` make a whole step."""

    @abstractmethod
    def on_call(self, route: Route, original: Callable[..., Any], arguments: Any, named: Any) -> Any:
        """Make an attention call that is not compiled."""

    @property
    def passes_in_this_step(self) -> int:
        return self.backward_passes - self._passes_before

    def on_batch(self, batch: Any) -> None:  # noqa: B027 (optional)
        """Called with each batch of a DataLoader."""

    def on_inputs(self, shapes: list[torch.Size]) -> None:  # noqa: B027 (optional)
        """Called with what the model gets for training, after `watch_inputs`."""

    def watch_inputs(self) -> None:
        """Without modules, the first products of attention that is written out are all that shows a step's size."""
        MODEL.watcher = self.on_the_models_call
        places.STATE.observer = None if MODEL.roots else self._note_inputs

    def on_the_models_call(self, root: Root, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self._note_inputs((*arguments, *named.values()))
        return root.changed(*arguments, **named)

    def _note_inputs(self, given: Any) -> None:
        if not in_a_backward_pass() and not is_outside_training():
            self.on_inputs(shapes_in(given))

    def before_evaluating(self) -> None:  # noqa: B027 (optional)
        """Called when a module goes into eval mode."""

    def after_backward(self) -> None:  # noqa: B027 (optional)
        """Called when a backward pass has ended."""

    def say(self, event: object) -> None:
        if not self.ranks.index or isinstance(event, Failed | Stopped):
            channel.send(event)

    def halt(self, event: Failed | Stopped | None = None) -> NoReturn:
        if event:
            self.say(event)
        channel.wait_to_be_killed()

    def _hook_in(self) -> None:
        observe_with(torch.compiler.disable(self._on_call))
        MODEL.before_a_call = self._ends.in_a_forward_pass
        wrap(torch.amp.GradScaler, "step", self._step_if_finite)
        wrap(DataLoader, "__iter__", self._start_an_epoch)
        wrap(compat.LoaderIterator, "__next__", self._load)
        wrap(nn.Module, "train", self._set_mode)
        wrap(torch.serialization, "_save", self._save)
        atexit.register(self._at_exit)
        self._excepthook, sys.excepthook = sys.excepthook, self._uncaught

    def _on_call(self, route: Route, original: Callable[..., Any], arguments: Any, named: Any) -> Any:
        self._ends.in_a_forward_pass()
        return self.on_call(route, original, arguments, named)

    def _backward(self, make_the_pass: Callable[[], Any], outputs: Any) -> Any:
        phases.begin("backward")
        stepped = len(self.stepped)
        self.before_backward(outputs)
        gradients = make_the_pass()
        if type(outputs) is Tensor and outputs.numel() == 1:
            self.last_loss = outputs.detach()
        self.backward_passes += 1
        phases.begin("optimizer" if self.passes_in_this_step >= self.passes_a_step else "forward")
        self.after_backward()
        if not self.step and not self.optimizers and self.backward_passes >= PASSES_WITHOUT_AN_UPDATE:
            self.halt(Stopped(reason=f"in {self.backward_passes} backward passes, {NO_OPTIMIZER}"))
        if len(self.stepped) > stepped and self.ends_a_step():  # its optimizers step in the gradients' hooks
            self._end_step()
        return gradients

    def _step_if_finite(self, step: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """After an overflow the scaler calls no optimizer, so that batch becomes part of the next step."""
        before = self.step, len(self.stepped)
        result = step(*arguments, **named)
        self.non_training_events += before == (self.step, len(self.stepped))
        return result

    def _start_an_epoch(self, start_it: Callable[[Any], Any], loader: DataLoader[Any]) -> Any:
        start = self._enter_a_loader()
        try:
            return start_it(loader)
        finally:
            self.loaders.add_a_start(loader.dataset, phases.timed_seconds() - start)
            self._leave_a_loader(start)

    def _load(self, load: Callable[[Any], Any], loader: Any) -> Any:
        self._ends.look()
        start = self._enter_a_loader()
        try:
            batch = load(loader)
            self.loaders.add_a_batch(loader, phases.timed_seconds() - start)
            self.on_batch(batch)
            return batch
        except StopIteration:
            self.loaders.add_an_end(loader, phases.timed_seconds() - start)
            raise
        finally:
            self._leave_a_loader(start)

    def _enter_a_loader(self) -> float:
        self._open_loaders += 1  # one loader can read another
        phases.begin("data")
        return phases.timed_seconds()

    def _leave_a_loader(self, start: float) -> None:
        self._open_loaders -= 1
        if not self._open_loaders:
            self.loader_seconds += phases.timed_seconds() - start
            phases.begin("forward")

    def _set_mode(self, train: Callable[..., nn.Module], module: nn.Module, mode: bool = True) -> nn.Module:
        if module.training and not mode:
            self._ends.look()
            self.non_training_events += 1
            self.before_evaluating()
        return train(module, mode)

    def _save(self, save: Callable[..., None], *arguments: Any, **named: Any) -> None:
        self._ends.look()
        self.non_training_events += 1
        save(*arguments, **named)

    def _after_update(self, optimizer: Optimizer) -> None:
        self.stepped.append(optimizer)
        if in_a_backward_pass():
            return
        if self.ends_a_step():
            self._end_step()
        elif len(self.stepped) > len(self.optimizers) + _MOST_REPEATED_UPDATES:
            self.halt(Stopped(reason=f"after {counted(self.step, 'step')}, {_OPTIMIZER_HAS_STOPPED}"))

    def _end_step(self) -> None:
        if not self.step:
            self._take_a_rank()
            self._first_step.close()
        self.step += 1
        try:
            with torch.enable_grad():
                next(self._steps)
        except StopIteration:
            self.say(None)
            self.halt()
        except Exception as error:  # the script must not get to catch it
            traceback.print_exc()
            self.halt(failure_in_the_script(error))
        self.stepped, self.non_training_events, self._passes_before = [], 0, self.backward_passes
        self.step_began = time.perf_counter()
        phases.begin("forward")

    def _take_a_rank(self) -> None:
        if distributed.is_available() and distributed.is_initialized():
            self.ranks = Ranks(Rank(distributed.get_rank(), distributed.get_world_size()))
            if int(os.environ.get("LOCAL_WORLD_SIZE", self.ranks.count)) != self.ranks.count:
                self.halt(Stopped(reason="the script trains on several nodes. Rank it on one, and `exec` it on all"))
        try:
            (self.folder / f"rank-{self.ranks.index}").mkdir()
        except FileExistsError:
            self.halt(Stopped(reason="the command starts a second training. Rank one at a time"))

    def _uncaught(self, kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
        self._excepthook(kind, error, stack)
        self.say(failure_in_the_script(error))

    def _at_exit(self) -> None:
        with suppress(ValueError):  # the generator is running if the script exits from inside one of our checks
            self._steps.close()  # it may be in the profiler, which crashes a process that ends around it
        self.say(Ended(steps=self.step, backward_passes=self.backward_passes))
