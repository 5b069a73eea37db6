"""A plugin with eleven names for one SDPA call, and one that makes a step slower by a known time. See twins.yaml."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from attnbench.attention import Plan, register

# GPU clock cycles of spinning in each call: over two layers, about 5% of twins.yaml's step on an H100.
DELAY = 1_700_000


def twin(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=plan.causal, scale=plan.scale).transpose(1, 2)


for letter in "abcdefghijk":
    register(f"twin_{letter}", supports={"causal"})(twin)


@register("delayed", supports={"causal"})
def delayed(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    torch.cuda._sleep(DELAY)
    return twin(q, k, v, plan)
