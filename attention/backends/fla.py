"""flash-linear-attention's chunked Triton kernels."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnbench.attention import varlen
from attnbench.attention.backend import Backend, Library, Limits
from attnbench.attention.lengths import Lengths
from attnbench.attention.plan import Plan
from attnbench.attention.problem import Problem

_ONES = 16  # one would do, but rows must stay aligned


class Fla(Backend):
    name = "fla"
    summary = "chunk_linear_attn, which autotunes for minutes and is hidden from the compiler"
    library = Library("fla-core", "fla.ops.linear_attn", "pip install fla-core")
    # Its fp32 matmuls are TF32, which an fp32 cell's check would rightly call wrong.
    limits = Limits({"cuda": {"linear", "causal", "padded", "packed"}}, only="linear", half_on_cuda=True)
    runs = frozenset({"fla"})

    def refuse(self, problem: Problem) -> list[str]:
        return [] if problem.pattern.causal else ["its kernel is causal"]

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        if lengths.batching != "packed":
            return plan  # padding lies to the right, where no real causal query looks
        return replace(plan, offsets=varlen.offsets(lengths, plan.order, problem.device, spare=False))

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        from fla.ops.linear_attn import chunk_linear_attn

        shape, dtype = v.shape, v.dtype
        # Its own normaliser casts everything to fp32. Channels of ones give the same sums in the same pass.
        v = pad(v, (0, _ONES), value=1.0)
        if dtype == torch.float16:  # the sums would overflow
            q, k, v = q.float(), k.float(), v.float()
        if plan.offsets is not None:
            q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
        with torch.autocast("cuda", enabled=False):
            sums: Tensor = chunk_linear_attn(q, k, v, scale=1.0, normalize=False, cu_seqlens=plan.offsets)[0]
        total, weight = torch.split(sums, [shape[-1], _ONES], dim=-1)
        return (total / weight[..., :1]).to(dtype).view(shape)


BACKENDS = [Fla()]
