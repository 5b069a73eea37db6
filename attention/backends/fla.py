"""flash-linear-attention's chunked Triton kernels."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnbench.attention.backend import Backend, Kernels, Library, Limits, Plan
from attnbench.attention.backends import custom_ops, varlen
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

_ONES = 16  # one would do, but rows must stay aligned


# The library hides its call from the compiler. Only its plan for documents needs that: it reads cu_seqlens back.
@torch.library.custom_op("attnbench::fla", mutates_args=())
def _sums(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _call(q, k, v, None)


@torch.library.custom_op("attnbench::fla_backward", mutates_args=())
def _sums_backward(q: Tensor, k: Tensor, v: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from fla.ops.simple_gla.chunk import chunk_simple_gla_bwd

    q, k, v, gradient = (x.contiguous() for x in (q, k, v, gradient))
    unused = dict.fromkeys(("g", "g_gamma", "initial_state", "dht"))
    dq, dk, dv, *_ = chunk_simple_gla_bwd(q=q, k=k, v=v, do=gradient, scale=1.0, **unused)
    return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)


custom_ops.connect(_sums, _sums_backward)


def _call(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    from fla.ops.linear_attn import chunk_linear_attn

    with torch.autocast("cuda", enabled=False):
        sums: Tensor = chunk_linear_attn(q, k, v, scale=1.0, normalize=False, cu_seqlens=cu_seqlens)[0]
    return sums


@custom_ops.fused_on_cuda
def _with_ones(v: Tensor) -> Tensor:
    """Append channels of ones, whose outputs are the normaliser. fla's own would cast everything to fp32."""
    return pad(v, (0, _ONES), value=1.0)


@custom_ops.fused_on_cuda
def _normalised(sums: Tensor) -> Tensor:
    return sums[..., :-_ONES] / sums[..., -1:]


class Fla(Backend):
    name = "fla"
    summary = "chunk_linear_attn, which is causal and autotunes for minutes"
    library = Library(
        "fla-core",
        "fla.ops.linear_attn",
        "pip install fla-core",
        "It autotunes for minutes at first use, in each cell. Raise `measure.timeout` if that is cut off. "
        "With `packed` batches it reads `cu_seqlens` back to the host, which breaks the graph.",
    )
    # Its fp32 matmuls are TF32, which an fp32 cell's check would rightly call wrong.
    limits = Limits({"cuda": {"linear", "causal", "padded", "packed"}}, only="linear", half_on_cuda=True)
    kernels = (Kernels("fla", r"^chunk_(fwd|bwd)_kernel"),)
    tunes_itself = True

    def refuse(self, problem: Problem) -> list[str]:
        return [] if problem.pattern.causal else ["its kernel is causal"]

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        return varlen.planned(plan, lengths, problem.device, spare=False) if problem.needs_mask else plan

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        shape, dtype = v.shape, v.dtype
        q, k, v = q.contiguous(), k.contiguous(), _with_ones(v)  # or each pass would copy them
        if dtype == torch.float16:  # the sums would overflow
            q, k, v = q.float(), k.float(), v.float()
        if plan.cu_seqlens is None:
            sums = _sums(q, k, v)
        else:
            sums = _call(q.flatten(0, 1)[None], k.flatten(0, 1)[None], v.flatten(0, 1)[None], plan.cu_seqlens)
        return _normalised(sums).to(dtype).view(shape)


BACKENDS = [Fla()]
