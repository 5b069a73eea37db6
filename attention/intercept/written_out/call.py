"""The one call that attention becomes which was written out. It is dispatched as a library's call is."""

from typing import NamedTuple

import torch
from torch import Tensor

from attnbench.attention.backend import repeat_kv
from attnbench.attention.intercept.dispatch import dispatch
from attnbench.attention.intercept.router import Router, pattern_of_call
from attnbench.attention.intercept.tensor_masks import attend_with_tensor


class Arguments(NamedTuple):
    q: Tensor  # [rows, heads, tokens, head_dim], as SDPA takes them
    k: Tensor
    v: Tensor
    mask: Tensor | None  # boolean or additive, and not trained
    bias: Tensor | None
    causal: bool
    scale: float
    softcap: float | None
    dropout: float


def attend(*arguments: object) -> Tensor:
    return dispatch(route, formula, arguments, {})  # type: ignore[no-any-return]


def route(
    router: Router,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    pattern = pattern_of_call(causal=causal, scale=scale, softcap=softcap, dropout=dropout)
    # Kernels need the channels side by side, and a model may have them first.
    q, k, v = [(x if x.stride(-1) == 1 else x.contiguous()).transpose(1, 2) for x in (q, k, v)]
    # The dtypes are those that the model's own products had, also where it kept one of them out of autocast.
    with torch.autocast(q.device.type, enabled=False):
        return attend_with_tensor(router, q, k, v, mask, pattern, bias=bias).transpose(1, 2)


def formula(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    """Stands for the model's own lines where those cannot be run: when its recorded calls are timed alone."""
    k, v = (repeat_kv(x.transpose(1, 2), q.shape[1]).transpose(1, 2) for x in (k, v))
    scores = q @ k.mT * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    scores = scores if bias is None else scores + bias
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -torch.inf)
    if mask is None:
        return torch.dropout(scores.softmax(-1), dropout, train=True).to(v.dtype) @ v
    is_boolean = mask.dtype == torch.bool
    blind = ~(mask if is_boolean else ~mask.isneginf()).any(-1, keepdim=True)
    scores = scores.masked_fill(~(mask | blind), -torch.inf) if is_boolean else scores + mask.masked_fill(blind, 0)
    return (torch.dropout(scores.softmax(-1), dropout, train=True).to(v.dtype) @ v).masked_fill(blind, 0)
