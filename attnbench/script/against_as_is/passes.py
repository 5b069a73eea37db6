"""Repeats a script's recorded pass from one state, and leaves its training as it was."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from attnbench import generators
from attnbench.attention.intercept.written_out.places import note_a_backward_pass
from attnbench.changes.model import MODEL
from attnbench.script.against_as_is.tape import Tape
from attnbench.verify.noise import same_draws, without_dropout
from attnbench.workloads.model_state import ModelState

_PASSES_OF_A_MODEL_WITH_STATE = 3
_SCALES = (1.0, 2.0**-6, 2.0**-12)  # for the loss, since a GradScaler tries scales that overflow


@dataclass(frozen=True)
class Outcome:
    """Of the last pass, on the host."""

    losses: list[Tensor]
    gradients: dict[str, Tensor]
    state: dict[str, Tensor]  # what the model carries into its next pass

    @cached_property
    def is_finite(self) -> bool:
        return all(x.sum(dtype=torch.float64).isfinite() for x in self.gradients.values())


class Passes:
    def __init__(self, tape: Tape) -> None:
        self._tape, self._model = tape, nn.ModuleList(root.module for root in MODEL.roots)
        names = {id(x): name for name, x in MODEL.weights().items()}
        self.weights = {
            names.get(key, f"a weight of {list(x.shape)} outside the model"): x for key, x in tape.weights.items()
        }
        self.is_noisy, self.count, self._scale = False, 1, 1.0

    def first(self) -> Outcome:
        """Call this with the script as it is. It finds out how all others are to be made."""
        with self._from_one_state() as state:
            before = generators.fingerprint()
            outcome = self._one()
            self.is_noisy = generators.fingerprint() != before
            self.count = _PASSES_OF_A_MODEL_WITH_STATE if state.has_changed() else 1
        if not self.is_noisy and self.count == 1 and outcome.is_finite:
            return outcome
        for self._scale in _SCALES:
            if (outcome := self.outcome()).is_finite:
                break
        return outcome

    def outcome(self) -> Outcome:
        with self._from_one_state():
            for _ in range(self.count):
                outcome = self._one()
        return outcome

    def _one(self) -> Outcome:
        with ExitStack() as stack:
            if self.is_noisy:
                stack.enter_context(without_dropout())
                stack.enter_context(same_draws())
            ends = self._tape.replay()
            losses = [_on_the_host(x) for x, _ in ends]
            backward = inspect.unwrap(torch.autograd.backward)  # this is no pass of the script's
            backward([x for x, _ in ends], [self._scale * gradient for _, gradient in ends])
            note_a_backward_pass()
        gradients = {
            name: _on_the_host(torch.zeros_like(x) if x.grad is None else x.grad) for name, x in self.weights.items()
        }
        for x in self.weights.values():
            x.grad = None
        return Outcome(losses, gradients, dict(_state()))

    @contextmanager
    def _from_one_state(self) -> Iterator[ModelState]:
        weights = list(self.weights.values())
        before = [(x.grad, x.requires_grad, dict(x._post_accumulate_grad_hooks or {})) for x in weights]
        state = ModelState(self._model, files=_own_files(self._model))
        for x in weights:
            x.grad, x.requires_grad = None, True  # a GAN freezes its parts in turn
            (x._post_accumulate_grad_hooks or {}).clear()  # an optimizer may step in them
        try:
            with generators.kept(), torch.enable_grad():
                generators.seed_all(0)
                yield state
        finally:
            state.restore()
            for x, (gradient, is_trained, hooks) in zip(weights, before, strict=True):
                x.grad, x.requires_grad = gradient, is_trained
                if hooks:
                    x._post_accumulate_grad_hooks.update(hooks)


def _on_the_host(x: Tensor) -> Tensor:
    """Of a sharded tensor, this rank's part."""
    x = getattr(x, "_local_tensor", x).detach()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.to_dense()
    return x.to("cpu", torch.promote_types(x.dtype, torch.float32), copy=True)


def _state() -> Iterator[tuple[str, Tensor]]:
    for root in MODEL.roots:
        for prefix, module in root.module.named_modules(prefix=MODEL.name_of(root)):
            for name, x in {**vars(module), **dict(module.named_buffers(recurse=False))}.items():
                # What needs a gradient is an activation that the model keeps, such as its attention's weights.
                if type(x) in (int, float) or (type(x) is Tensor and not x.requires_grad and not x.is_meta):
                    value = x if isinstance(x, Tensor) else torch.tensor(float(x), dtype=torch.float64, device="cpu")
                    yield f"{prefix}.{name}".lstrip("."), _on_the_host(value)


def _own_files(model: nn.Module) -> list[dict[str, Any]]:
    """A script's own model may also keep state in its file's variables."""
    files = {sys.modules.get(type(module).__module__) for module in model.modules()}
    return [vars(file) for file in files if file and "-packages" not in str(getattr(file, "__file__", ""))]
