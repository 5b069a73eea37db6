"""A backend of your own. Rank it with: attnbench run examples/own_backend.yaml"""

import torch
from torch import Tensor

from attnbench.attention import Plan, register

ROWS = 128


@register("in_slices", supports={"causal"})
def in_slices(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    """The formula, a slice of queries at a time, without the keys that causality hides."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # from [batch, tokens, heads, head_dim]
    parts = []
    for start in range(0, q.shape[2], ROWS):
        keys = slice(start + ROWS if plan.causal else None)
        scores = q[:, :, start : start + ROWS] @ k[:, :, keys].mT * plan.scale
        if plan.causal:
            future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(start + 1)
            scores = scores.masked_fill(future, float("-inf"))
        parts.append(scores.softmax(-1) @ v[:, :, keys])
    return torch.cat(parts, dim=2).transpose(1, 2)
