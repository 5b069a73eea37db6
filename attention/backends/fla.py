"""flash-linear-attention's chunked Triton kernels."""

from dataclasses import replace

from torch import Tensor

from attnbench.attention import varlen
from attnbench.attention.backend import Backend, Library, Limits
from attnbench.attention.lengths import Lengths
from attnbench.attention.plan import Plan
from attnbench.attention.problem import Problem


class Fla(Backend):
    name = "fla"
    summary = "chunk_linear_attn. With the normaliser it casts to fp32, and it is hidden from the compiler"
    library = Library("fla-core", "fla.ops.linear_attn", "pip install fla-core")
    # Its fp32 matmuls are TF32, which an fp32 cell's check would rightly call wrong.
    limits = Limits({"cuda": {"linear", "causal", "padded", "packed"}}, only="linear", half_on_cuda=True)
    runs = frozenset({"fla"})
    computes_in_fp32 = True

    def refuse(self, problem: Problem) -> list[str]:
        return [] if problem.pattern.causal else ["its kernel is causal"]

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        if lengths.batching != "packed":
            return plan  # padding lies to the right, where no real causal query looks
        return replace(plan, offsets=varlen.offsets(lengths, plan.order, problem.device, spare=False))

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        from fla.ops.linear_attn import chunk_linear_attn

        shape = v.shape
        if plan.offsets is not None:
            q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
        output: Tensor = chunk_linear_attn(q, k, v, scale=1.0, normalize=True, cu_seqlens=plan.offsets)[0]
        return output.view(shape)


BACKENDS = [Fla()]
