"""A stand-in for xformers' memory_efficient_attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.router import Router, pattern_of_call
from attnbench.attention.intercept.tensor_masks import attend_with_tensor


def _route(
    router: Router,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Any = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,  # the choice of kernel, which is what a backend replaces
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    q, k, v = map(_with_heads, (query, key, value))
    kind, pattern = type(attn_bias).__name__, pattern_of_call(scale=scale, dropout=p)
    if attn_bias is None:
        output = router.attend(q, k, v, pattern)
    elif kind == "LowerTriangularMask":
        output = router.attend(q, k, v, replace(pattern, causal=True))
    elif kind in ("BlockDiagonalMask", "BlockDiagonalCausalMask") and _is_one_sequence(attn_bias):
        documents, pattern = attn_bias.q_seqinfo, replace(pattern, causal=kind == "BlockDiagonalCausalMask")
        output = router.attend_between(q, k, v, pattern, documents.seqstart.to(q.device), documents.max_seqlen)
    else:
        if type(attn_bias) is not Tensor:
            alike = (1, 1) if kind != "LowerTriangularMaskWithTensorBias" else (q.shape[0], q.shape[2])
            attn_bias = attn_bias.materialize((*alike, q.shape[1], k.shape[1]), q.dtype, q.device)
        mask = attn_bias[:, None] if attn_bias.ndim == 3 else attn_bias.flatten(1, -3)
        output = attend_with_tensor(router, q, k, v, mask, pattern)
    return output.reshape(*query.shape[:-1], value.shape[-1]).to(output_dtype or output.dtype)


def _is_one_sequence(mask: Any) -> bool:
    return bool(mask.q_seqinfo.seqstart_py == mask.k_seqinfo.seqstart_py)


def _with_heads(x: Tensor) -> Tensor:
    """It also takes no heads, and [batch, tokens, groups, heads of a group, channels] with k and v expanded."""
    if x.ndim == 3:
        return x[:, :, None]
    if x.ndim == 5:
        return x[:, :, :, 0] if x.stride(3) == 0 else x.flatten(2, 3)
    return x


def route_for(name: str, function: Callable[..., Any]) -> Route:
    return _route


ROUTES = {"memory_efficient_attention": _route}
BY_MODULE = {"xformers.ops.fmha": tuple(ROUTES)}
