"""FlexAttention: a kernel generated for the pattern, which skips the blocks that the mask empties."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from attnbench.attention.backend import Backend, Kernels, Limits, Plan, differ, padded_heads
from attnbench.attention.backends.flash_attn_4 import FLASH_ATTN_4, GROUPS_NEED_EQUAL_HEADS, OnVersion4
from attnbench.attention.bypass import unredirected
from attnbench.attention.catalog import Option
from attnbench.attention.compat import inductor_keeping_saved_tensors
from attnbench.attention.layout.bias import by_distance
from attnbench.attention.layout.block_mask import BLOCK, block_mask, block_mask_of_mod, block_mask_of_tensor, tile_order
from attnbench.attention.layout.masks import dense_mask, whole_mask_mod
from attnbench.attention.layout.order import Order
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

_TILE = {"kv_tile": Option(tuple, "The box of a grid that makes one block, for all tokens")}
_KERNEL_OPTIONS = {
    **{f"BLOCK_{side}": Option(int, "A tile's size in the forward pass") for side in ("M", "N")},
    **{f"BLOCK_{side}": Option(int, "A tile's size in the backward pass") for side in ("M1", "N1", "M2", "N2")},
    **{
        f"{prefix}{name}": Option(int, f"Triton's warps, and its pipeline stages, in {where}")
        for prefix, where in (("", "both passes"), ("fwd_", "the forward pass"), ("bwd_", "the backward pass"))
        for name in ("num_warps", "num_stages")
    },
    "PRESCALE_QK": Option(bool, "Scale q before the product"),
    "ROWS_GUARANTEED_SAFE": Option(bool, "Promise that every query sees a key in each block"),
    "BLOCKS_ARE_CONTIGUOUS": Option(bool, "Promise that a row's blocks follow each other"),
    "USE_TMA": Option(bool, "Load tiles with Hopper's copy engine"),
}
# With a bias, the default tiles can run out of shared memory. Their 8 warps are too many for these, and slow.
_SMALL_TILES = {f"BLOCK_{side}": 64 for side in ("M", "N", "M1", "N1", "M2", "N2")} | {"num_warps": 4}
_FEATURES = frozenset(
    {"causal", "window", "padded", "packed", "mask", "neighborhood", "gqa", "cross", "padded_keys"}
    | {"softcap", "alibi", "score_mod"}
)
_READ_TENSORS = frozenset({"padded", "packed", "padded_keys", "neighborhood", "alibi"})  # in their mods
_flex_attention: Any = unredirected(flex_attention)


@dataclass(frozen=True)
class _State:
    block_mask: BlockMask | None
    kernel_options: dict[str, Any]
    shape: tuple[int, int, int, int]  # batch, heads, queries and keys


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Uncompiled, it builds the whole score matrix. With fullgraph, the recompile limit is an error, not that.
    return torch.compile(function, fullgraph=True, backend=inductor_keeping_saved_tensors)


def _attend(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Tensor:
    # Transposed inside the graph. Outside it, torch 2.11 would copy the output's gradient to put the heads first.
    output: Tensor = _flex_attention(*(x.transpose(1, 2) for x in (q, k, v)), **arguments)
    return output.transpose(1, 2)


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, **arguments: Any) -> Tensor:
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    output, found = _flex_attention(*heads_first, return_aux=AuxRequest(lse=True), **arguments)
    kept = torch.sigmoid(found.lse - sinks[:, None])
    # Scaled as a matrix of rows. With four axes, torch 2.11's Inductor writes the gradient of `kept` densely and reads
    # it with padded strides, and dq and dk come out wrong.
    by_token = output.transpose(1, 2)
    scaled: Tensor = by_token.flatten(0, 2) * kept.transpose(1, 2).reshape(-1, 1)
    return scaled.to(output.dtype).view(by_token.shape)


class Flex(Backend):
    name = "flex"
    summary = "FlexAttention with a block mask; its kernel is compiled even in an eager model"
    limits = Limits({"cuda": _FEATURES | {"bias", "sinks"}}, capability=(7, 0))
    kernels: Sequence[Kernels] = (
        Kernels("flex", r"^triton_tem_.*flex_attention|^triton_flex_attention", generated=True),
    )
    options = MappingProxyType(_TILE | _KERNEL_OPTIONS)
    takes_block_masks = True

    def refuse(self, problem: Problem) -> list[str]:
        if math.prod(self.option("kv_tile") or ()) > BLOCK:
            return [f"its tiles hold at most {BLOCK} tokens"]
        return ["its head size must be at least 16"] if min(problem.qk_dim, problem.v_dim) < 16 else []

    def slow_paths(self, problem: Problem) -> list[str]:
        exact = not problem.half and torch.get_float32_matmul_precision() == "highest"
        dtype = ["in fp32 its kernel uses no tensor cores, which it does in bf16 or with TF32"] if exact else []
        # With its default tiles the kernel needs 257 KiB, and Hopper has 227.
        tiles = ["heads over 256 fit into shared memory only with small tiles"] if problem.qk_dim > 256 else []
        return dtype + tiles + padded_heads(problem, [1 << power for power in range(10)])

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        neighborhood = problem.pattern.neighborhood
        return tile_order(neighborhood, lengths, problem.device, self.option("kv_tile")) if neighborhood else Order()

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        pattern, blocks = problem.pattern, None
        shape = (len(lengths.rows), problem.heads, lengths.width, lengths.keys)
        if pattern.masked:
            plan = replace(plan, mask=dense_mask(pattern, lengths, problem.device, problem.heads))
        elif pattern.has_mask_mod:
            blocks = block_mask_of_mod(whole_mask_mod(pattern, lengths, problem.device), shape, problem.device)
        else:
            blocks = block_mask(pattern, lengths, problem.device, self.option("kv_tile"))
        return replace(plan, state=_State(blocks, self._kernel_options(problem), shape))

    def _kernel_options(self, problem: Problem) -> dict[str, Any]:
        options: dict[str, Any] = {}
        if problem.heads != problem.kv_heads:
            options["BACKEND"] = "TRITON"  # under 128 queries it would pick its decoding kernel, which fails with those
        # For fp32, wide heads and older cards, torch's own tiles are smaller already.
        large_tiles = problem.half and max(problem.qk_dim, problem.v_dim) <= 128
        large_tiles = large_tiles and torch.cuda.get_device_capability(problem.device) >= (8, 0)
        if problem.pattern.bias and large_tiles and not self.under_max_autotune:
            options |= _SMALL_TILES
        return options | {name: value for name in _KERNEL_OPTIONS if (value := self.option(name)) is not None}

    def bind(self, plan: Plan, operands: dict[str, Any]) -> Plan:
        mask = operands.get("mask")
        if isinstance(mask, Tensor):
            mask = block_mask_of_tensor(mask if plan.mask is None else mask & plan.mask, plan.state.shape)
        plan = replace(plan, **{name: x for name, x in operands.items() if name != "mask"})
        if mask is not None:
            plan = replace(plan, state=replace(plan.state, block_mask=mask))
        return plan if plan.buckets is None else replace(plan, bias=by_distance(operands["bias"], plan.buckets))

    def fits_any_shape(self, plan: Plan) -> bool:
        return plan.state.block_mask is None and not plan.pattern.operands

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        arguments = {
            "score_mod": _score_mod(plan, (q.shape[0], q.shape[2], q.shape[1], k.shape[1])),
            "block_mask": plan.state.block_mask,
            "scale": plan.scale,
            "enable_gqa": differ(q.shape[2], k.shape[2]),
            "kernel_options": plan.state.kernel_options,
        }
        if plan.sinks is not None:
            arguments["sinks"] = plan.sinks
        function = _attend if plan.sinks is None else _with_sinks
        attend = function if torch.compiler.is_compiling() else _compiled(function)
        output: Tensor = attend(q, k, v, **arguments)
        return output


class FlexFlash(OnVersion4, Flex):
    name = "flex_flash"
    summary = "FlexAttention on FlashAttention 4's kernels, for Hopper"
    # Its tiles must divide our blocks of 128 tokens, which those for wider heads and for Blackwell do not.
    limits = Limits(
        {"cuda": _FEATURES},
        half_on_cuda=True,
        max_head_dim=128,
        head_dim_multiple=8,
        capability=(9, 0),
        newest_capability=(9, 0),
    )
    kernels = (replace(FLASH_ATTN_4, generated=True),)
    options = MappingProxyType(_TILE)

    def refuse(self, problem: Problem) -> list[str]:
        # Inductor then does not know that the kernel reads the tensors in its mods. That only works where they are
        # inputs of a graph that runs in one piece.
        if torch.__version__ < "2.13":
            if "mask" in problem.features and problem.compiled:
                return ["before torch 2.13 it takes no mask tensor in a compiled model"]
            if self.under_cuda_graphs and problem.features & _READ_TENSORS:
                return ["before torch 2.13 it takes no documents, neighborhoods or ALiBi under CUDA graphs"]
        if problem.heads != problem.kv_heads and problem.qk_dim != problem.v_dim and problem.backward:
            return [GROUPS_NEED_EQUAL_HEADS]
        return super().refuse(problem)

    def _kernel_options(self, problem: Problem) -> dict[str, Any]:
        return {"BACKEND": "FLASH"}

    def slow_paths(self, problem: Problem) -> list[str]:
        return []

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        if not torch.compiler.is_compiling() and not q.requires_grad and (k.requires_grad or v.requires_grad):
            q = q.detach().requires_grad_()  # Inductor cannot generate this backward kernel unless dq is wanted
        return super().call(q, k, v, plan)


def _score_mod(plan: Plan, shape: tuple[int, ...]) -> Callable[..., Tensor] | None:
    softcap, slopes, users, centre = plan.softcap, plan.alibi_slopes, plan.score_mod, plan.width - 1
    if plan.bias is None and slopes is None and not softcap:
        return users
    relative = plan.bias if plan.buckets is not None else None
    dense = plan.bias.expand(shape) if plan.bias is not None and relative is None else None

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        if softcap:
            score = softcap * torch.tanh(score / softcap)
        if slopes is not None:
            score = score - slopes[h] * (q_idx - kv_idx).abs()
        if relative is not None:
            score = score + relative[h, kv_idx - q_idx + centre]
        if dense is not None:
            score = score + dense[b, h, q_idx, kv_idx]
        return score if users is None else users(score, b, h, q_idx, kv_idx)

    return score_mod


BACKENDS = [Flex(), FlexFlash()]
