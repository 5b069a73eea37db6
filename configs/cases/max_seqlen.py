"""flash-attn's varlen call, with the longest document's length known on the host, or fetched from the GPU each time."""

from dataclasses import replace
from functools import lru_cache

from torch import Tensor

from attnbench.attention import Plan, register
from attnbench.attention.registry import get_backend

FLASH = get_backend("flash_attn")


def longest(offsets: Tensor) -> int:
    return int(offsets.diff().max())


remembered = lru_cache(maxsize=64)(longest)  # as a loader would know it


def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, max_seqlen: int) -> Tensor:
    FLASH.load()
    return FLASH.call(q, k, v, replace(plan, max_seqlen=max_seqlen))


@register("max_seqlen_on_host", only="packed")
def on_host(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    return attend(q, k, v, plan, remembered(plan.cu_seqlens))


@register("max_seqlen_on_gpu", only="packed")
def on_gpu(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    assert plan.cu_seqlens is not None
    return attend(q, k, v, plan, longest(plan.cu_seqlens))
