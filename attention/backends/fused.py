"""The backends of our own Triton kernels."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from attnbench.attention.backend import Kernels, Library, Limits, Plan
from attnbench.attention.backends import varlen
from attnbench.attention.layout.bias import bucket_of_distance, by_distance
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Buckets
from attnbench.attention.problem import Problem

# Distances beyond the reach that still get an entry: a whole tile of them, so that no lookup needs a bound.
_MARGIN = 257


class _Fused(varlen.VarlenBackend):
    library = Library(
        "triton",
        "triton",
        "pip install triton",
        "A CUDA build of torch for Linux brings it. It needs a C compiler on the PATH.",
    )


class FusedBias(_Fused):
    name = "fused_bias"
    summary = "our Triton kernel for T5's bucketed bias and its gradient"
    limits = Limits(
        {"cuda": {"bias", "padded", "packed"}},
        only="bias",
        half_on_cuda=True,
        max_head_dim=128,
        equal_head_dims=True,
        capability=(8, 0),
    )
    kernels = (Kernels("fused_bias", r"^_fused_bias_"),)

    def refuse(self, problem: Problem) -> list[str]:
        return [] if isinstance(problem.pattern.bias, Buckets) else ["it needs the bias as a bucket table, not dense"]

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        buckets = problem.pattern.bias
        assert isinstance(buckets, Buckets)
        reach = min(buckets.reach, lengths.width)
        relative_bias = bucket_of_distance(buckets, reach + _MARGIN, problem.device)
        return replace(super().prepare(plan, problem, lengths), buckets=relative_bias, state=reach)

    def bind(self, plan: Plan, operands: dict[str, Any]) -> Plan:
        assert plan.buckets is not None
        return replace(plan, bias=by_distance(operands["bias"], plan.buckets))

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        from attnbench.attention.kernels import bias

        flat = (x.flatten(0, 1) for x in (q, k, v))
        output: Tensor = bias.forward(*flat, plan.bias, plan.cu_seqlens, plan.max_seqlen, plan.state, plan.scale)[0]
        return output.view(v.shape)


class FusedLinear(_Fused):
    name = "fused_linear"
    summary = "our Triton kernel for causal linear attention with its normaliser"
    limits = Limits(
        {"cuda": {"linear", "causal", "padded", "packed"}},
        only="linear",
        half_on_cuda=True,
        max_head_dim=256,
        capability=(8, 0),
    )
    kernels = (Kernels("fused_linear", r"^_fused_linear_"),)

    def refuse(self, problem: Problem) -> list[str]:
        return [] if problem.pattern.causal else ["its kernel is causal"]

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        from attnbench.attention.kernels import linear

        output: Tensor = linear.forward(*(x.flatten(0, 1) for x in (q, k, v)), plan.cu_seqlens, plan.max_seqlen)[0]
        return output.view(v.shape)


BACKENDS = [FusedBias(), FusedLinear()]
