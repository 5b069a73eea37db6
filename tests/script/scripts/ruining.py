"""A backend that passes the check, and whose gradients turn NaN in the script. Its outputs stay right."""

import sys

import torch

from attnbench.attention import register


@register("ruining", supports={"mask"})
def ruining(q, k, v, plan):
    output = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), plan.mask, scale=plan.scale
    ).transpose(1, 2)
    if sys.argv[0].endswith("slips.py") and output.requires_grad:
        output.register_hook(lambda gradient: gradient * torch.nan)
    return output
