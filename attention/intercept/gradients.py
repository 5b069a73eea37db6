"""Tells what a foreign training does with an attention call's gradients."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from attnbench.attention.compat import backward_pass_id, forward_gradients_enabled, inside_torch_func


def in_a_backward_pass() -> bool:
    return backward_pass_id() >= 0


def is_outside_training() -> bool:
    """Whether the running code has switched gradients off, as for a teacher."""
    # Reentrant checkpointing makes a trained call without gradients too. It does so inside an autograd.Function,
    # which also switches forward-mode gradients off.
    return not torch.is_grad_enabled() and (torch.is_inference_mode_enabled() or forward_gradients_enabled())


def when_differentiated(output: Tensor, note: Callable[[Tensor, int], None]) -> None:
    """Call `note` for each backward pass through an attention call, with the gradient and the passes before it.

    If gradients are enabled inside `note`, that pass builds a graph.
    """
    passes = count()

    def hook(gradient: Tensor | None) -> None:
        if gradient is not None:
            note(gradient, next(passes))

    # The transforms of torch.func always build one.
    if output.requires_grad and not inside_torch_func():
        output.register_hook(unserializable_hook(hook))


def nodes_behind(*outputs: Tensor) -> Iterator[Any]:
    """Walk autograd's graph back from these tensors, and give each node once."""
    waiting, seen = [x.grad_fn for x in outputs], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [parent for parent, _ in node.next_functions]
