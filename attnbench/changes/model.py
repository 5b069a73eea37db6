"""Finds a script's model, and gets between the script and it.

The model is its *roots*: the outermost modules that a step calls with gradients. There are several in a GAN, or where
the script calls the parts itself. Each gets a `Wrapper` in the attribute that `Module.compile` uses, which no
`state_dict`, pickle or copy takes along. Changes apply only to a root's training calls, so evaluation and sampling run
as they are written, and compile nothing.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DataParallel, DistributedDataParallel

from attnbench.attention.intercept.gradients import in_a_backward_pass, is_outside_training, when_differentiated
from attnbench.attention.live_objects import live_objects
from attnbench.nested import tensors_in
from attnbench.results.record import InputSize
from attnbench.source_lines import is_inside_compiled_code

Function = Callable[..., Any]
UNREACHED_MODEL = "the script calls its model from inside a function that it compiles, where nothing can be changed"
_ATTRIBUTE = "_compiled_call_impl"


class Wrapper:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.own: Function | None = vars(module).get(_ATTRIBUTE)  # what the script's own `compile()` has put there
        self.compiled: Function | None = None
        self.dtype_that_is_cast: torch.dtype | None = None  # the script gets such outputs as copies in another

    def put_in(self) -> None:
        vars(self.module)[_ATTRIBUTE] = self  # not by setattr, which torch.compile's module hands on to its inner one

    def take_out(self) -> None:
        vars(self.module)[_ATTRIBUTE] = self.own

    def __reduce__(self) -> tuple[Any, ...]:
        """A module with a `__getstate__` of its own may keep the attribute. It then gets None."""
        return type(None), ()

    @property
    def as_written(self) -> Function:
        return self.own or self.module._call_impl


class Block(Wrapper):
    """A part of a root that is compiled by itself."""

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        is_trained = not torch.compiler.is_compiling() and (MODEL.is_running or in_a_backward_pass())
        return (self.compiled if is_trained and self.compiled else self.as_written)(*arguments, **named)


class Root(Wrapper):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.around: Callable[..., Any] | None = None  # it gets the function to call, and that one's arguments
        self._was_in_train_mode = module.training
        self._modes: set[bool] = set()  # a script may train a pass in eval mode, to have one without dropout

    def note_a_call(self, output: Any) -> None:
        """A mode counts as the training's once a pass in it has been differentiated."""
        mode = self.module.training
        self._was_in_train_mode |= mode
        for x in (x for x in tensors_in(output) if not x.is_leaf):  # a weight would keep the hook
            when_differentiated(x, lambda *_: self._modes.add(mode))

    def _is_in_a_trainings_mode(self) -> bool:
        return self.module.training in (self._modes or {self._was_in_train_mode})  # a frozen part may stay in eval mode

    @cached_property
    def device(self) -> torch.device:
        return next(self.module.parameters()).device

    @cached_property
    def place(self) -> str | None:
        """Such as `Agent.critic`, if it is a part of a module that the script does not call as a whole."""
        modules = live_objects(nn.Module, with_subclasses=True)
        holders = (x for x in modules if not type(x).__module__.startswith("torch.") and "_modules" in vars(x))
        places = (
            f"{type(holder).__name__}.{path}"
            for holder in holders
            for path, part in holder.named_modules()
            if path and part is self.module
        )
        return max(places, key=lambda place: (place.count("."), place), default=None)

    @property
    def name(self) -> str:
        return self.place or type(getattr(self.module, "_orig_mod", self.module)).__name__

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling() or MODEL.is_running or torch.jit.is_tracing():
            return self.as_written(*arguments, **named)
        if is_outside_training():
            MODEL.calls_without_gradients += 1
            return self.as_written(*arguments, **named)
        if not self._is_in_a_trainings_mode():
            with MODEL.evaluating():
                return self.as_written(*arguments, **named)
        MODEL.before_a_call()
        MODEL.calls += 1
        return MODEL.watcher(self, arguments, named) if MODEL.watcher else self.changed(*arguments, **named)

    def changed(self, *arguments: Any, **named: Any) -> Any:
        """Call the module with the changes that are applied now."""
        function, MODEL.is_running = self.compiled or self.as_written, True
        try:
            return self.around(function, *arguments, **named) if self.around else function(*arguments, **named)
        finally:
            MODEL.is_running = False


class ScriptModel:
    def __init__(self) -> None:
        self.roots: list[Root] = []
        self.autocast_dtypes: set[torch.dtype] = set()  # of the script's own autocast, around any of its modules
        self.is_compiled = False  # by the script, as a whole or in parts
        self.has_replicas = False  # DataParallel copies a module's attributes, and our wrapper with them
        self.changing_sizes: list[InputSize] = []  # as a ranking has found them
        self.calls = 0  # that changes were applied to
        self.calls_without_gradients = 0  # in this step of a ranking
        self.is_running = self.is_evaluating = False
        self.before_a_call: Callable[[], None] = lambda: None
        self.watcher: Callable[[Root, tuple[Any, ...], dict[str, Any]], Any] | None = None  # it makes the call

    @contextmanager
    def finding(self) -> Iterator[None]:
        """Take the modules that are called meanwhile for the model. They must run uncompiled."""
        for root in self.roots:
            root.take_out()
        self.roots, self.autocast_dtypes, self.is_compiled = [], set(), False
        found: dict[nn.Module, Root] = {}
        running: list[nn.Module] = []

        def enter(module: nn.Module, _: Any) -> None:
            self.has_replicas |= isinstance(module, DataParallel) and len(module.device_ids) > 1
            if _only_passes_on(module):
                return
            running.append(module)
            if is_outside_training() or in_a_backward_pass() or (weight := next(module.parameters(), None)) is None:
                return
            if torch.amp.is_autocast_available(kind := weight.device.type) and torch.is_autocast_enabled(kind):
                self.autocast_dtypes.add(torch.get_autocast_dtype(kind))
            self.is_compiled = self.is_compiled or is_inside_compiled_code()
            if len(running) == 1 and not isinstance(module, torch.jit.ScriptModule):
                found[module] = found.get(module) or Root(module)

        def leave(module: nn.Module, _: Any, output: Any) -> None:
            if running and running[-1] is module:
                running.pop()
                if not running and module in found and not is_outside_training() and not in_a_backward_pass():
                    found[module].note_a_call(output)

        warnings.filterwarnings("ignore", r"Using `torch\.compile\(module\)` when there are global hooks")
        with ExitStack() as hooks:
            hooks.enter_context(register_module_forward_pre_hook(enter))
            hooks.enter_context(register_module_forward_hook(leave, always_call=True))
            yield
        self.roots = [] if self.has_replicas else list(found.values())
        for root in self.roots:
            root.put_in()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        before, self.is_evaluating = self.is_evaluating, True
        try:
            yield
        finally:
            self.is_evaluating = before

    def weights(self) -> dict[str, nn.Parameter]:
        return {name: x for root in self.roots for name, x in root.module.named_parameters(self.name_of(root))}

    def name_of(self, root: Root) -> str:
        """What the names of its parts begin with. Nothing, if it is the whole model."""
        if len(self.roots) == 1:
            return ""
        namesakes = [other for other in self.roots if other.name == root.name]
        return root.name + (f"[{namesakes.index(root)}]" if len(namesakes) > 1 else "")

    def parts(self) -> list[str]:
        """Name the roots, unless the script calls one whole model."""
        return [self.name_of(root) or root.name for root in self.roots if root.place or len(self.roots) > 1]


def _only_passes_on(module: nn.Module) -> bool:
    if isinstance(module, DistributedDataParallel | DataParallel):
        return True
    # Under DDP, Lightning has `training_step` stand in for `forward`. That logs, and is no part of the model.
    return "forward" in vars(module) and hasattr(type(module), "training_step")


MODEL = ScriptModel()
