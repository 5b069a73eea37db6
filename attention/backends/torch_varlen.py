"""PyTorch's own two ways to skip padding: `varlen_attn`, and SDPA over jagged tensors."""

import torch
from torch import Tensor
from torch.nn.attention import varlen as torch_varlen

from attnbench.attention.backend import Limits, Plan, repeat_kv
from attnbench.attention.backends import varlen
from attnbench.attention.backends.sdpa import CUDNN, FLASH, FUSED_KERNELS
from attnbench.attention.bypass import unredirected
from attnbench.attention.compat import torch_sdpa
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import Problem

varlen_attn = unredirected(torch_varlen.varlen_attn)  # type: ignore[arg-type]
_HAS_GQA = "enable_gqa" in (varlen_attn.__kwdefaults__ or {})


def _takes_empty_documents(pattern: Pattern) -> bool:
    """cuDNN does only from its 9.25 on. torch 2.14 can give it calls that see all keys, and 2.15 causal ones too."""
    if pattern.window or torch.__version__ < ("2.15" if pattern.causal else "2.14"):
        return True
    return (torch.backends.cudnn.version() or 0) >= 92500


class TorchVarlen(varlen.VarlenBackend):
    name = "torch_varlen"
    summary = "torch.nn.attention.varlen: PyTorch's FlashAttention 2 or cuDNN over `cu_seqlens`"
    limits = Limits(
        {"cuda": {"causal", "window", "padded", "packed", "gqa", "padded_keys", "chunk"}},
        half_on_cuda=True,
        max_head_dim=256,
        head_dim_multiple=8,
        equal_head_dims=True,
        capability=(8, 0),
    )
    kernels = (FLASH, CUDNN)

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        return varlen.planned(plan, lengths, problem.device, spare=_takes_empty_documents(problem.pattern))

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        if not _HAS_GQA:
            k, v = repeat_kv(k, q.shape[2]), repeat_kv(v, q.shape[2])
        reach = plan.window - 1 if plan.window else -1
        options = {"scale": plan.scale, "window_size": (reach, 0 if plan.causal else reach)}
        if k.shape[2] != q.shape[2]:
            options["enable_gqa"] = True
        flat = (x.flatten(0, 1) for x in (q, k, v))
        output: Tensor = varlen_attn(*flat, *plan.varlen_arguments, **options)
        return output.view(q.shape)


class Nested(varlen.VarlenBackend):
    name = "nested"
    summary = "SDPA over jagged nested tensors"
    limits = Limits(
        {
            "cpu": {"padded", "packed", "gqa", "padded_keys", "chunk"},
            "cuda": {"causal", "padded", "packed", "dropout", "gqa", "padded_keys", "chunk"},
        },
        head_dim_multiple=8,
        equal_head_dims=True,
    )
    kernels = FUSED_KERNELS

    def refuse(self, problem: Problem) -> list[str]:
        return ["on CPU it cannot be compiled"] if problem.device.type == "cpu" and problem.compiled else []

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        # An empty document would rule out its fused kernels.
        return varlen.planned(plan, lengths, problem.device, spare=False)

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        def jagged(x: Tensor, cu_seqlens: Tensor | None, max_seqlen: int) -> Tensor:
            values = repeat_kv(x, q.shape[2]).flatten(0, 1).contiguous()
            # Without the two bounds it would read the cu_seqlens back from the GPU in every call.
            nested = torch.nested.nested_tensor_from_jagged(values, cu_seqlens, min_seqlen=1, max_seqlen=max_seqlen)
            return nested.transpose(1, 2)

        cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k = plan.varlen_arguments
        queries = jagged(q, cu_seqlens, max_seqlen)
        keys, values = (jagged(x, cu_seqlens_k, max_seqlen_k) for x in (k, v))
        output = torch_sdpa(queries, keys, values, dropout_p=plan.dropout, is_causal=plan.causal, scale=plan.scale)
        return output.transpose(1, 2).values().reshape(q.shape)


BACKENDS = [TorchVarlen(), Nested()]
