"""Finds the module in which a row's forward pass begins to differ from that of `as_is`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from attnbench.changes.model import MODEL

_SAMPLE = 4096  # values of each tensor


class Activation(NamedTuple):
    module: str
    is_input: bool
    values: list[Tensor]


@contextmanager
def activations() -> Iterator[list[Activation]]:
    """Note what goes into each module and what comes out, in order. Dynamo can trace these hooks."""
    seen: list[Activation] = []

    def note(name: str, is_input: bool, value: Any) -> None:
        tensors = [x for x in tree_leaves(value) if type(x) is Tensor and x.is_floating_point()]
        samples = [x.detach().flatten()[:: 1 + x.numel() // _SAMPLE].float().clone() for x in tensors[:1]]
        seen.append(Activation(name, is_input, samples))

    def before(name: str, module: nn.Module, inputs: Any) -> None:
        note(name, True, inputs)

    def after(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        note(name, False, output)

    with ExitStack() as hooks:
        for root in MODEL.roots:
            for path, module in root.module.named_modules(prefix=MODEL.name_of(root)):
                kind = type(module).__name__
                name = f"{path.replace('_orig_mod.', '')} ({kind})" if module is not root.module else kind
                hooks.enter_context(module.register_forward_pre_hook(partial(before, name)))
                hooks.enter_context(module.register_forward_hook(partial(after, name)))
        yield seen


def first_to_differ(found: list[Activation], true: list[Activation], bound: float) -> str | None:
    """An input that differs was made by the code of the module around it."""
    running: list[str] = []
    for ours, theirs in zip(found, true, strict=False):
        is_same = ours[:2] == theirs[:2] and all(map(partial(_are_close, bound), ours.values, theirs.values))
        if not is_same:
            return running[-1] if running else "the script's own code between its modules"
        if theirs.is_input:
            running.append(theirs.module)
        elif running:
            running.pop()
    return None


def _are_close(bound: float, found: Tensor, true: Tensor) -> bool:
    if found.shape != true.shape:
        return False
    is_finite = torch.isfinite(true)
    return bool((found - true)[is_finite].norm() <= bound * true[is_finite].norm())
