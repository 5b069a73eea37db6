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
from attnbench.attention.intercept.mask_reading import HIDDEN

_SWALLOWS_SCORES = -1e20  # float64 has steps of 16,384 there


def with_causality(mask: Tensor, queries: int, keys: int) -> Tensor:
    past = torch.ones(queries, keys, dtype=torch.bool, device=mask.device).tril()
    return mask & past if mask.dtype == torch.bool else mask.where(past, -torch.inf)


def has_blind_queries(mask: Tensor, causal: bool) -> bool:
    """This waits for the device."""
    if causal:  # a first query that is blind shows it for a padding mask, which has one row for all queries
        mask = with_causality(mask, *mask.shape[2:])
    return bool((~mask.any(-1) if mask.dtype == torch.bool else mask.amax(-1) <= HIDDEN).any())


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
    if k.requires_grad and not torch.compiler.is_compiling():
        output = _GradientOfSwallowedKeys.apply(output, scale, q, k, v, lifted.detach(), swallowed)  # type: ignore[no-untyped-call]
    return output.masked_fill(sees_nothing.transpose(1, 2), 0)


class _GradientOfSwallowedKeys(torch.autograd.Function):
    """The formula's k gets a gradient from those queries too, which a query of zeros does not give it."""

    @staticmethod
    def forward(context: Any, output: Tensor, scale: float, *tensors: Tensor) -> Tensor:
        context.scale = scale
        context.save_for_backward(*tensors)
        return output.view_as(output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, lifted, swallowed = context.saved_tensors
        theirs, of_keys = gradient * swallowed.transpose(1, 2), None
        if theirs.any():  # hardly any loss reads a padded position, and this takes the whole score matrix
            wide = torch.promote_types(q.dtype, torch.float32)
            weights = lifted.to(wide).softmax(-1)
            of_weights = torch.einsum("bqhd,bkhd->bhqk", theirs.to(wide), repeat_kv(v, q.shape[2]).to(wide))
            of_scores = weights * (of_weights - (weights * of_weights).sum(-1, keepdim=True))
            of_keys = torch.einsum("bhqk,bqhd->bkhd", of_scores, q.to(wide) * context.scale)
            of_keys = of_keys.unflatten(2, (k.shape[2], -1)).sum(3).to(k.dtype)
        return gradient, None, None, of_keys, None, None, None
