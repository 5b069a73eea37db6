"""Tells when a script has updated its weights, with an `Optimizer` or without one.

    ends = StepEnds(lambda optimizer: print("an update has ended"))

An optimizer's update ends with its `step`. One by hand calls nothing that could be hooked, so `by_hand.py` looks at the
weights once the script goes on to something else. The callback then gets an optimizer that only lists those weights.
"""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from itertools import count
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from attnbench.attention.intercept.gradients import in_a_backward_pass
from attnbench.attention.intercept.written_out.places import note_a_backward_pass
from attnbench.script.by_hand import UpdatesByHand
from attnbench.script.wrapping import wrap
from attnbench.source_lines import frames

_AROUND_EACH_UPDATE = "Optimizer.profile_hook_step.<locals>.wrapper"
_PASSES_BESIDE_AN_UNUSED_OPTIMIZER = 100
PASSES_WITHOUT_AN_UPDATE = 300  # after which none is expected


@dataclass
class _Calls:
    """An optimizer's calls of `step` on the gradients of one backward pass. DeepSpeed makes one for each group."""

    progress: int = 0
    made: int = 0
    expected: int = 1
    follow_a_pass: bool = False
    passes: int = 0


class StepEnds:
    """`around_a_pass(make_it, outputs)` makes each backward pass that can lead to an update."""

    def __init__(
        self,
        after_update: Callable[[Optimizer], object],
        around_a_pass: Callable[[Callable[[], Any], Any], Any] = lambda make_it, _: make_it(),
    ) -> None:
        # All that the script has made, numbered in that order, without those that another one drives.
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._after_update, self._around_a_pass, self._numbers = after_update, around_a_pass, count()
        self._calls: weakref.WeakKeyDictionary[Optimizer, _Calls] = weakref.WeakKeyDictionary()
        self._passes = self._progress = 0  # the second also counts attention calls
        self._is_calling_back = False
        self._by_hand: UpdatesByHand | None = UpdatesByHand(self._call_back)
        register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        wrap(Optimizer, "__init__", self._new_optimizer)
        wrap(torch.autograd, "backward", self._backward)
        self._follow_autograd_grad()

    def look(self) -> None:
        """Say that the script turns to something else, such as loading or saving, so an update by hand may be over."""
        if self._by_hand:
            self._by_hand.look()

    def in_a_forward_pass(self) -> None:
        """Say that the model or attention is called. A script without modules gives no other sign of that."""
        self._progress += 1
        if self._by_hand:
            self._by_hand.look(at_a_forward_pass=torch.is_grad_enabled())

    def stop_looking(self) -> None:
        """Report no more updates by hand, which saves the script the cost of finding them."""
        if self._by_hand:
            self._by_hand.stop()
            self._by_hand = None

    def _call_back(self, optimizer: Optimizer) -> None:
        self._is_calling_back = True
        try:
            self._after_update(optimizer)
        finally:
            self._is_calling_back = False

    def _new_optimizer(self, initialise: Callable[..., None], optimizer: Optimizer, *given: Any, **named: Any) -> None:
        initialise(optimizer, *given, **named)
        self.optimizers[optimizer] = next(self._numbers)

    def _updates_may_be_by_hand(self) -> bool:
        # An optimizer gets the first say, since weights also change on the way to its step, as under SAM or FSDP.
        return self._by_hand is not None and (
            self._by_hand.has_found_one or not self.optimizers or self._passes > _PASSES_BESIDE_AN_UNUSED_OPTIMIZER
        )

    def _backward(self, backward: Callable[..., None], tensors: Any, *arguments: Any, **named: Any) -> None:
        self._make_a_pass(partial(backward, tensors, *arguments, **named), tensors)

    def _follow_autograd_grad(self) -> None:
        """A script without an optimizer needs no `.grad`, and so no `backward`."""
        grad = torch.autograd.grad

        @wraps(grad)
        def followed(outputs: Any, inputs: Any, *arguments: Any, **named: Any) -> Any:
            make_it = partial(grad, outputs, inputs, *arguments, **named)
            # Unlike `wrap`, this leaves a compiler free to trace through it.
            if torch.compiler.is_compiling() or named.get("create_graph") or not self._updates_may_be_by_hand():
                return make_it()
            package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
            return make_it() if package in ("torch", "attnbench") else make_a_pass(make_it, outputs)

        make_a_pass = torch.compiler.disable(self._make_a_pass)
        torch.autograd.grad = followed

    def _make_a_pass(self, make_it: Callable[[], Any], outputs: Any) -> Any:
        if self._is_calling_back or in_a_backward_pass():  # the second is reentrant checkpointing
            return make_it()
        note_a_backward_pass()
        self._passes += 1
        self._progress += 1
        if self._by_hand and self._updates_may_be_by_hand():
            with self._by_hand.backward_pass(outputs):
                return self._around_a_pass(make_it, outputs)
        return self._around_a_pass(make_it, outputs)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._by_hand and self._by_hand.has_found_one:  # an optimizer that joins later
            return
        self.stop_looking()
        # The stack tells whether one optimizer drives another. A count would go wrong when a `step` raises.
        if sum(frame.f_code.co_qualname == _AROUND_EACH_UPDATE for frame in frames()) > 1:
            self.optimizers.pop(optimizer, None)
            return
        if optimizer not in self.optimizers:  # it was unpickled, or copied
            self.optimizers[optimizer] = next(self._numbers)
        calls = self._calls.get(optimizer) or _Calls()
        if calls.progress != self._progress or not calls.follow_a_pass:
            # The last update tells how many calls this one has. So the very first ends with its first call.
            calls = _Calls(self._progress, 0, calls.made or 1, self._passes > calls.passes, self._passes)
            self._calls[optimizer] = calls
        calls.made += 1
        if calls.made == calls.expected:
            self._call_back(optimizer)
            calls.progress = self._progress  # the callback's own attention calls are not the script's
