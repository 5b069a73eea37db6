"""FlexAttention: a Triton kernel generated for the pattern, which skips the blocks that the mask empties."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from attnbench.attention.backend import Backend, Kernels, Limits, Option, Plan
from attnbench.attention.layout.bias import by_distance
from attnbench.attention.layout.block_mask import BLOCK, block_mask, tile_order
from attnbench.attention.layout.order import Order
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

# Under 128 queries it would pick its decoding kernel, which fails with grouped heads.
_NO_DECODING: Any = {"BACKEND": "TRITON"}
# With a trained bias, the default tiles run out of shared memory. Their 8 warps are too many for these, and slow.
_SMALL_TILES: Any = {f"BLOCK_{side}": 64 for side in ("M", "N", "M1", "N1", "M2", "N2")} | {"num_warps": 4}


@cache
def _compiled() -> Callable[..., Any]:
    # Uncompiled, it builds the whole score matrix. With fullgraph, the recompile limit is an error, not that.
    return torch.compile(flex_attention, fullgraph=True)


class Flex(Backend):
    name = "flex"
    summary = "FlexAttention with a block mask; its kernel is compiled even in an eager model"
    limits = Limits(
        {
            "cuda": {
                "causal",
                "window",
                "padded",
                "packed",
                "bias",
                "mask",
                "neighborhood",
                "gqa",
                "cross",
                "padded_keys",
            }
        },
        capability=(7, 0),
    )
    kernels = (Kernels("flex", r"^triton_tem_.*flex_attention|^triton_flex_attention", generated=True),)
    options = MappingProxyType({"kv_tile": Option(tuple, "The box of a grid that makes one block, for all tokens")})

    def refuse(self, problem: Problem) -> list[str]:
        if math.prod(self.option("kv_tile") or ()) > BLOCK:
            return [f"its tiles hold at most {BLOCK} tokens"]
        return ["its head size must be at least 16"] if min(problem.qk_dim, problem.v_dim) < 16 else []

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        neighborhood = problem.pattern.neighborhood
        return tile_order(neighborhood, lengths, problem.device, self.option("kv_tile")) if neighborhood else Order()

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        return replace(plan, state=block_mask(problem.pattern, lengths, problem.device, self.option("kv_tile")))

    def bind(self, plan: Plan, operands: dict[str, Any]) -> Plan:
        if plan.buckets is not None:
            operands = operands | {"bias": by_distance(operands["bias"], plan.buckets)}
        return replace(plan, **operands)

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        attend: Any = flex_attention if torch.compiler.is_compiling() else _compiled()
        grouped = bool(q.shape[2] != k.shape[2])
        output: Tensor = attend(
            q.transpose(1, 2),
            k.transpose(1, 2),
            v.transpose(1, 2),
            score_mod=_score_mod(plan, (q.shape[0], q.shape[2], q.shape[1], k.shape[1])),
            block_mask=plan.state,
            scale=plan.scale,
            enable_gqa=grouped,
            kernel_options=(_NO_DECODING if grouped else {}) | ({} if plan.bias is None else _SMALL_TILES),
        )
        return output.transpose(1, 2)


def _score_mod(plan: Plan, shape: tuple[int, ...]) -> Callable[..., Tensor] | None:
    if plan.bias is None and plan.mask is None:
        return None
    relative_bias = plan.bias if plan.buckets is not None else None
    dense = plan.bias.expand(shape) if plan.bias is not None and relative_bias is None else None
    mask = None if plan.mask is None else plan.mask.expand(shape)
    centre = plan.width - 1

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        if relative_bias is not None:
            score = score + relative_bias[h, kv_idx - q_idx + centre]
        if dense is not None:
            score = score + dense[b, h, q_idx, kv_idx]
        return score if mask is None else torch.where(mask[b, h, q_idx, kv_idx], score, float("-inf"))

    return score_mod


BACKENDS = [Flex()]
