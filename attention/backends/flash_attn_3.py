"""FlashAttention 3. Its Python interface differs from build to build, so this calls the two C++ operators below it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Kernels, Library, Limits, Plan, padded_heads, require_one_launch, torch_cuda
from attnbench.attention.backends.flash_common import (
    FLASH_FEATURES,
    FlashWithOurOp,
    KernelArguments,
    define_op,
    gradient_of_sinks,
    with_sinks,
)
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

FLASH_ATTN_3 = Kernels("flash-attn 3", r"flash::.*(FlashAttn|enable_sm90)")


def _keywords(given: KernelArguments) -> dict[str, Any]:
    return {
        "cu_seqlens_q": given.cu_seqlens_q,
        "cu_seqlens_k": given.cu_seqlens_k,
        "max_seqlen_q": given.max_seqlen_q,
        "max_seqlen_k": given.max_seqlen_k,
        "softmax_scale": given.scale,
        "is_causal": given.causal,
        "window_size_left": given.reach,
        "window_size_right": given.reach,
        "softcap": given.softcap,
    }


def _forward(qkv: Sequence[Tensor], given: KernelArguments) -> tuple[Tensor, Tensor]:
    out, lse, *_ = torch.ops.flash_attn_3.fwd(*qkv, num_splits=1, **_keywords(given))
    return (out, lse) if given.sinks is None else with_sinks(out, lse, given.sinks)


def _backward(
    d_out: Tensor, qkv: Sequence[Tensor], out: Tensor, lse: Tensor, gradients: Sequence[Tensor], given: KernelArguments
) -> Tensor | None:
    torch.ops.flash_attn_3.bwd(d_out, *qkv, out, lse, *gradients, deterministic=given.deterministic, **_keywords(given))
    return None if given.sinks is None else gradient_of_sinks(d_out, out, lse, given.sinks)


class FlashAttn3(FlashWithOurOp):
    name = "flash_attn_3"
    summary = "FlashAttention 3, for Hopper: dense, window and varlen calls"
    library = Library(
        "flash-attn-3",
        "flash_attn_3._C",
        "pip install flash-attn-3 --index-url https://download.pytorch.org/whl/cu130",
        "It is not on PyPI. Take the index for your torch's CUDA; the `missing` row names it. Once it is installed, "
        "`xformers` calls it too, and that row says so.",
    )
    limits = Limits(
        {"cuda": FLASH_FEATURES | {"sinks"}},
        half_on_cuda=True,
        max_head_dim=256,
        head_dim_multiple=8,
        capability=(9, 0),
        newest_capability=(9, 0),
    )
    kernels = (FLASH_ATTN_3,)
    public_call = "flash_attn_interface.{}"
    op = staticmethod(define_op(name, _forward, _backward))

    def install_command(self) -> str:
        return super().install_command().replace("cu130", f"cu{torch_cuda()}")

    def slow_paths(self, problem: Problem) -> list[str]:
        return padded_heads(problem, (64, 96, 128, 192, 256))

    def refuse(self, problem: Problem) -> list[str]:
        if problem.qk_dim != problem.v_dim and (problem.qk_dim, problem.v_dim) != (192, 128):
            return ["it needs queries and values of one head size, or of 192 and 128"]
        if self.option("deterministic") and problem.backward and problem.qk_dim > 192:
            return ["its deterministic backward pass takes heads of at most 192 channels"]
        return super().refuse(problem)

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        if problem.backward:  # some builds drop the launch's error, and return gradients that were never written
            require_one_launch(self.name, lengths)
        return super().prepare(plan, problem, lengths)


BACKENDS = [FlashAttn3()]
