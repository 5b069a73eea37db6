"""Finds the updates of a script that has no `Optimizer`, by looking at its weights.

    loss.backward()         `backward_pass` notes how the weights are, and hooks the next module or compiled function
    weight -= weight.grad   nothing is called
    loss = model(batch)     `look` finds them changed, and calls back before the forward pass begins

A write through `.data`, or by a kernel, shows only in the values, and reading those waits for a GPU. So once such
updates have come at the same place a few times, they are counted there instead.
"""

import os
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from attnbench.attention import compat
from attnbench.attention.intercept.gradients import nodes_behind
from attnbench.source_lines import is_inside_compiled_code

_WATCHED_WEIGHTS = 8  # a single one may be an expert that some steps leave alone
_WATCHED_VALUES = 1021  # of each
_UPDATES_FOR_A_HABIT = 3
_FREE_TO_READ = {"cpu"}


class _Watched:
    """A weight, as it was before a backward pass."""

    def __init__(self, weight: Tensor, *, by_value: bool) -> None:
        self.weight = weight
        self._marks, self._values = self._read_marks(), self._read_values() if by_value else None

    def shows_a_write(self) -> bool:
        return self._marks != self._read_marks()

    def has_changed(self) -> bool:
        return self.shows_a_write() or (self._values is not None and not torch.equal(self._values, self._read_values()))

    def _read_marks(self) -> tuple[int, int]:
        return compat.writes_to(self.weight), _own_part(self.weight).data_ptr()

    def _read_values(self) -> Tensor:
        """Give their bytes, since a NaN is unequal to itself."""
        with compat.without_dispatch_modes():
            own = _own_part(self.weight).detach()
            if not own.untyped_storage().size():  # sharding has freed it
                return torch.empty(0)
            stride = (own.numel() // _WATCHED_VALUES) | 1  # an odd one meets every column
            return own.reshape(-1)[::stride].clone().view(torch.uint8)


class UpdatesByHand:
    """`after_update` gets an optimizer that never steps, and lists the weights that the first update changed."""

    def __init__(self, after_update: Callable[[Optimizer], None]) -> None:
        self._after_update = after_update
        self._optimizer: Optimizer | None = None
        self._weights: list[Tensor] = []  # the few that are watched, once an update has shown which change
        self._watched: list[_Watched] = []
        self._by_value = self._is_searching = True
        self._passes = self._looks = 0  # since the last update, and since the last pass
        self._places: deque[tuple[int, int]] = deque(maxlen=_UPDATES_FOR_A_HABIT)  # those two, at the last updates
        self._habit: tuple[int, int] | None = None
        self._thread: tuple[int, int] | None = None  # that of the last pass, while its update may yet come
        self._module_hook: RemovableHandle | None = None
        self._follows_compiled_code = False

    @property
    def has_found_one(self) -> bool:
        return self._optimizer is not None

    @contextmanager
    def backward_pass(self, outputs: Any) -> Iterator[None]:
        self.look(at_a_forward_pass=True)  # that pass may have given no sign
        self._passes, self._looks = self._passes + 1, 0
        if not self._habit:
            # With more passes than usual, the script may have gone on to other weights.
            self._is_searching = self._passes > max((passes for passes, _ in self._places), default=0)
            weights = dict.fromkeys(self._weights + (_weights_behind(outputs) if self._is_searching else []))
            self._watched = [_Watched(x, by_value=self._by_value or self._is_searching) for x in weights]
        yield
        self._thread = _this_thread()
        if not self._follows_compiled_code:
            self._follows_compiled_code = True
            compat.before_compiled_code(self._before_compiled_code)
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")
        if not is_inside_compiled_code():
            self._module_hook = register_module_forward_pre_hook(self._before_a_module)

    def look(self, *, at_a_forward_pass: bool = False) -> None:
        """No update is expected between the beginning of a trained forward pass and its backward pass."""
        if self._thread is None or self._thread != _this_thread():  # a loader's workers inherit the hooks
            return
        self._looks += 1
        if self._habit:
            is_updated = self._passes >= self._habit[0] and (self._looks >= self._habit[1] or at_a_forward_pass)
        else:
            is_updated = any(each.has_changed() for each in self._watched)
        if is_updated or at_a_forward_pass:
            self.stop()
        if is_updated:
            self._end_update()

    def stop(self) -> None:
        """Look no more until the next backward pass."""
        self._thread = None
        self._unhook_modules()

    def _unhook_modules(self) -> None:
        if self._module_hook:
            self._module_hook.remove()
            self._module_hook = None

    def _before_a_module(self, module: nn.Module, _: Any) -> None:
        self.look(at_a_forward_pass=torch.is_grad_enabled() and any(x.requires_grad for x in module.parameters()))

    def _before_compiled_code(self) -> None:
        self._unhook_modules()  # or the compiler would trace the hook
        self.look()  # this code may be the update itself

    def _end_update(self) -> None:
        if self._is_searching and not self._habit:
            self._choose_weights()
        self._places.append((self._passes, self._looks))
        self._passes, self._watched, device = 0, [], self._weights[0].device.type
        is_regular = self._places.count(self._places[0]) == _UPDATES_FOR_A_HABIT
        if is_regular and self._by_value and device not in _FREE_TO_READ:
            self._habit = self._places[0]
        assert self._optimizer
        # The script may have entered these for its forward pass, and an optimizer's update ends outside them.
        with (
            torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext(),
            torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
        ):
            self._after_update(self._optimizer)

    def _choose_weights(self) -> None:
        changed = [each for each in self._watched if each.has_changed()]
        chosen = changed[:: -(-len(changed) // _WATCHED_WEIGHTS)]
        self._weights = [each.weight for each in chosen]
        self._by_value = not all(each.shows_a_write() for each in chosen)
        self._optimizer = self._optimizer or Optimizer([each.weight for each in changed], {})


def _this_thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _own_part(weight: Tensor) -> Tensor:
    return getattr(weight, "_local_tensor", weight)


def _weights_behind(outputs: Any) -> list[Tensor]:
    """Beside parameters, other leaves of the graph are inputs, such as the noise of adversarial training."""
    nodes = nodes_behind(*(x for x in tree_leaves(outputs) if isinstance(x, Tensor)))
    leaves = [x for node in nodes if isinstance(x := getattr(node, "variable", None), Tensor)]
    leaves = [x for x in leaves if x.layout == torch.strided and not x.is_nested and not x.is_meta]
    return [x for x in leaves if isinstance(x, nn.Parameter)] or leaves
