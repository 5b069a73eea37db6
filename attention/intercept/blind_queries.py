"""Queries whose mask hides every key, as with padding on the left. Kernels disagree about them, so none gets one.

| the mask's row    | the formula gives, in float64            | what is done                               |
| False, or -inf    | zeros, as SDPA defines it                | it sees all keys, and its output is zeroed |
| -10,000, or -1e9  | ordinary weights                         | the row's largest value is subtracted      |
| a dtype's minimum | equal weights: it rounds all scores away | the same, with a query of zeros            |

From -1e9 on, a fused kernel's gradients are too large by a factor of the number of keys, since its `lse` is rounded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import repeat_kv
from attnbench.attention.compat import assert_on_the_device
from attnbench.attention.intercept.mask_reading import HIDDEN

_SWALLOWS_SCORES = -1e20  # float64 has steps of 16,384 there
_UNLIKE_ROWS = (
    "attnbench: the loss reads padded positions whose mask mixes -inf with a dtype's minimum, and a graph cannot give "
    "them their gradient. Hide all keys with the same value, or use a boolean mask"
)


def with_causality(mask: Tensor, queries: int, keys: int) -> Tensor:
    past = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    return mask & past if mask.dtype == torch.bool else mask.where(past, -torch.inf)


def has_blind_queries(mask: Tensor, causal: bool) -> bool:
    """This waits for the device."""
    if causal:  # a first query that is blind shows it for a padding mask, which has one row for all queries
        mask = with_causality(mask, *mask.shape[2:])
    return bool((~mask.any(-1) if mask.dtype == torch.bool else mask.amax(-1) <= HIDDEN).any())


def cannot_wait_for(tensor: Tensor) -> bool:
    """Say whether a graph is being made, which cannot ask for the tensor's values."""
    return torch.compiler.is_compiling() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def attend_with_blind_queries(
    attend: Callable[[Tensor, Tensor], Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """`attend` takes q and a mask in which each query sees a key."""
    if mask.dtype == torch.bool:
        sees_nothing = ~mask.any(-1, keepdim=True)
        return attend(q, mask | sees_nothing).masked_fill(sees_nothing.transpose(1, 2), 0)
    largest = mask.detach().amax(-1, keepdim=True)
    sees_nothing = largest.isneginf()
    swallowed = (largest <= _SWALLOWS_SCORES) & ~sees_nothing
    lifted = (mask - largest.where(largest <= HIDDEN, 0)).masked_fill(sees_nothing, 0)
    # Autograd knows nothing of rounding, so the formula's q still gets a gradient there.
    output = attend(q - q.detach() * swallowed.transpose(1, 2), lifted)
    if k.requires_grad:
        output = _GradientOfSwallowedKeys.apply(output, scale, q, k, v, lifted.detach(), swallowed)  # type: ignore[no-untyped-call]
    return output.masked_fill(sees_nothing.transpose(1, 2), 0)


class _GradientOfSwallowedKeys(torch.autograd.Function):
    """The formula's k gets a gradient from those queries too, which a query of zeros does not give it."""

    @staticmethod
    def forward(context: Any, output: Tensor, scale: float, *tensors: Tensor) -> Tensor:
        context.scale, context.in_a_graph = scale, cannot_wait_for(output)
        context.save_for_backward(*tensors)
        return output.view_as(output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, lifted, swallowed = context.saved_tensors
        theirs = gradient.where(swallowed.transpose(1, 2), 0)
        if not context.in_a_graph and not theirs.any():  # the usual case, since few losses read a padded position
            return gradient, None, None, None, None, None, None
        through = _through_one_row if context.in_a_graph else _through_all_rows
        of_keys = through(theirs, q * context.scale, repeat_kv(v, q.shape[2]), lifted)
        return gradient, None, None, of_keys.unflatten(2, (k.shape[2], -1)).sum(3).to(k.dtype), None, None, None


def _through_all_rows(gradient: Tensor, q: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Give k's gradient, where the mask alone sets the weights. This takes the whole score matrix."""
    wide = torch.promote_types(q.dtype, torch.float32)
    weights = mask.to(wide).softmax(-1)
    of_weights = torch.einsum("bqhd,bkhd->bhqk", gradient.to(wide), v.to(wide))
    of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
    return torch.einsum("bhqk,bqhd->bkhd", of_scores, q.to(wide))


def _through_one_row(gradient: Tensor, q: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """The same for a graph, which pays for it in every step, and so must do without the score matrix.

    All queries that have a gradient must share one row of the mask. Then they can be summed before they meet the keys.
    """
    is_read = gradient.abs().gt(0).any(-1).mT[..., None]  # the NaN of an overflow does not count
    if mask.shape[1] == 1:
        is_read = is_read.any(1, keepdim=True)
    row = mask.where(is_read, -torch.inf).amax(2, keepdim=True)
    assert_on_the_device(((mask == row) | ~is_read).all(), _UNLIKE_ROWS)
    row = row.where(is_read.any(2, keepdim=True), 0).expand(-1, -1, -1, v.shape[1])
    weights = row.softmax(-1).permute(0, 3, 1, 2)
    spread = weights * (v - (weights * v).sum(1, keepdim=True))
    summed = torch.einsum("bqhe,bqhd->bhed", gradient, q.to(gradient.dtype))
    return torch.einsum("bkhe,bhed->bkhd", spread.to(summed.dtype), summed)
