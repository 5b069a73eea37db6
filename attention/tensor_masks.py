"""Attention whose mask comes as SDPA takes it: one tensor, boolean or additive."""

from typing import Literal

import torch
from torch import Tensor

from attnbench.attention.pattern import Pattern
from attnbench.attention.router import Documents, Router


def attend_with_tensor(
    router: Router,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    causal: bool,
    scale: float | None,
    dropout: float,
    window: int | None = None,
    bias: Tensor | None = None,
    documents: Documents | None = None,
) -> Tensor:
    if mask is not None and mask.dtype != torch.bool:
        bias, mask = mask if bias is None else bias + mask, None
    kind: Literal["dense", "constant"] | None = None
    if bias is not None:
        kind = "dense" if bias.requires_grad else "constant"
    pattern = Pattern(causal=causal, window=window, masked=mask is not None, bias=kind, scale=scale, dropout=dropout)
    return router.attend(q, k, v, pattern, bias=bias, mask=mask, documents=documents)
