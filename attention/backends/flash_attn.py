"""FlashAttention 2."""

from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Kernels, Library, Limits, Plan, padded_heads
from attnbench.attention.backends.flash_attn_4 import FLASH_ATTN_4_LIBRARY
from attnbench.attention.backends.flash_common import FLASH_FEATURES, RESTORE_VERSION_4, Flash, reach
from attnbench.attention.backends.sdpa import FLASH_2_HEADS
from attnbench.attention.bypass import unredirected
from attnbench.attention.problem import Problem

FLASH_ATTN = Kernels("flash-attn", r"\bflash::flash_")


_CARDS_WITH_99_KIB = ((8, 6), (8, 9), (12, 0), (12, 1))  # of shared memory


class FlashAttn(Flash):
    name = "flash_attn"
    summary = "FlashAttention 2: dense, window and varlen calls"
    library = Library(
        "flash-attn",
        "flash_attn.flash_attn_interface",
        "pip install flash-attn --no-build-isolation",
        "PyPI has only its source, which can take hours to build. "
        "It does not build for torch 2.14, which needs the repository's. "
        "A build for another torch fails with an undefined symbol.",
    )
    limits = Limits(
        {"cuda": FLASH_FEATURES | {"dropout", "alibi"}},
        half_on_cuda=True,
        max_head_dim=256,
        equal_head_dims=True,
        capability=(8, 0),
    )
    kernels = (FLASH_ATTN,)
    public_call = "flash_attn.{}"

    def install_command(self) -> str:
        command = super().install_command()
        if torch.__version__ >= "2.14":  # whose headers need C++20, and PyPI's release is built as C++17
            command = command.replace("flash-attn", "git+https://github.com/Dao-AILab/flash-attention")
        return f"{command} && {RESTORE_VERSION_4}" if FLASH_ATTN_4_LIBRARY.version() else command

    def refuse(self, problem: Problem) -> list[str]:
        if problem.pattern.softcap and problem.pattern.dropout:
            return ["it takes no soft cap together with dropout"]
        is_small = torch.cuda.get_device_capability(problem.device) in _CARDS_WITH_99_KIB
        if is_small and problem.qk_dim > 192 and problem.pattern.dropout and problem.backward:
            return ["on this card it has no backward pass with dropout for heads of over 192 channels"]
        return super().refuse(problem)

    def slow_paths(self, problem: Problem) -> list[str]:
        return padded_heads(problem, FLASH_2_HEADS)

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        from flash_attn import flash_attn_func, flash_attn_varlen_func

        if plan.cu_seqlens is None:
            return unredirected(flash_attn_func)(q, k, v, **self._keywords(plan))
        flat = (x.flatten(0, 1) for x in (q, k, v))
        return unredirected(flash_attn_varlen_func)(*flat, *plan.varlen_arguments, **self._keywords(plan)).view(q.shape)

    def call_packed(self, qkv: Tensor, kv_heads: int, plan: Plan) -> Tensor:
        from flash_attn import flash_attn_qkvpacked_func, flash_attn_varlen_qkvpacked_func

        # It packs only equal numbers of heads. A compiler would copy the gradient's three parts, which it mutates.
        if qkv.shape[2] != 3 * kv_heads or torch.compiler.is_compiling():
            return super().call_packed(qkv, kv_heads, plan)
        qkv = qkv.unflatten(2, (3, kv_heads))
        if plan.cu_seqlens is None:
            return unredirected(flash_attn_qkvpacked_func)(qkv, **self._keywords(plan))
        attend_varlen = unredirected(flash_attn_varlen_qkvpacked_func)
        output = attend_varlen(qkv.flatten(0, 1), plan.cu_seqlens, plan.max_seqlen, **self._keywords(plan))
        return output.view(*qkv.shape[:2], *output.shape[1:])

    def _keywords(self, plan: Plan) -> dict[str, Any]:
        return {
            "dropout_p": plan.dropout,
            "softmax_scale": plan.scale,
            "causal": plan.causal,
            "window_size": (reach(plan), reach(plan)),
            "softcap": plan.softcap or 0.0,
            "alibi_slopes": None if plan.alibi_slopes is None else plan.alibi_slopes.float(),
            "deterministic": self.option("deterministic"),
        }


BACKENDS = [FlashAttn()]
