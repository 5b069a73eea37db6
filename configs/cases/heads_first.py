"""A common mistake: xformers is given SDPA's layout. It raises nothing, and attends over the heads."""

from torch import Tensor

from attnbench.attention import Plan, register
from attnbench.attention.registry import get_backend


@register("xformers_heads_first")
def heads_first(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    get_backend("xformers").load()
    from xformers.ops import memory_efficient_attention

    output: Tensor = memory_efficient_attention(*(x.transpose(1, 2) for x in (q, k, v)), scale=plan.scale)
    return output.transpose(1, 2)
