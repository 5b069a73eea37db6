"""Tells what a foreign training does with an attention call's gradients."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook


def in_a_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() >= 0)


def is_outside_training() -> bool:
    """Whether the running code has switched gradients off, as for a teacher."""
    # Reentrant checkpointing makes a trained call without gradients too. It does so inside an autograd.Function,
    # which also switches forward-mode gradients off.
    return not torch.is_grad_enabled() and (torch.is_inference_mode_enabled() or torch._C._is_fwd_grad_enabled())


def when_differentiated(output: Tensor, note: Callable[[bool], None]) -> None:
    """Call `note` for each backward pass through an attention call, and tell it whether that pass builds a graph."""
    # The transforms of torch.func always build one.
    if output.requires_grad and not torch._C._are_functorch_transforms_active():
        output.register_hook(unserializable_hook(lambda _: note(torch.is_grad_enabled())))
