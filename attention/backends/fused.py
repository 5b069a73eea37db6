"""Our Triton kernels, as custom ops that a compiler takes whole."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, Kernels, Library, Limits, Plan
from attnbench.attention.backends import varlen
from attnbench.attention.layout.bias import bucket_of_distance, by_distance
from attnbench.attention.layout.order import Order
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Buckets
from attnbench.attention.problem import Problem

# Distances beyond the reach that still get an entry: a whole tile of them, so that no lookup needs a bound.
_MARGIN = 257


@torch.library.custom_op("attnbench::fused_bias", mutates_args=())
def _bias(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    relative_bias: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    reach: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    from attnbench.attention.kernels import bias

    return bias.forward(q, k, v, relative_bias, cu_seqlens, max_seqlen, reach, scale)


@torch.library.custom_op("attnbench::fused_bias_backward", mutates_args=())
def _bias_backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    relative_bias: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    reach: int,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from attnbench.attention.kernels import bias

    return bias.backward(d_out, out, lse, q, k, v, relative_bias, cu_seqlens, max_seqlen, reach, scale)


@torch.library.custom_op("attnbench::fused_linear", mutates_args=())
def _linear(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int) -> tuple[Tensor, Tensor]:
    from attnbench.attention.kernels import linear

    return linear.forward(q, k, v, cu_seqlens, max_seqlen)


@torch.library.custom_op("attnbench::fused_linear_backward", mutates_args=())
def _linear_backward(
    d_out: Tensor, out: Tensor, z: Tensor, q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, max_seqlen: int
) -> tuple[Tensor, Tensor, Tensor]:
    from attnbench.attention.kernels import linear

    return linear.backward(d_out, out, z, q, k, v, cu_seqlens, max_seqlen)


def _connect(forward: Any, backward: Any, trained: int) -> None:
    """`backward` takes the output's gradient, both outputs and all inputs, of which the first `trained` get one."""

    def remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[: trained + 1])  # the cu_seqlens follow those
        ctx.numbers = inputs[trained + 1 :]
        ctx.set_materialize_grads(False)

    def differentiate(ctx: Any, d_out: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        return *backward(d_out, *ctx.saved_tensors, *ctx.numbers), None, *[None] * len(ctx.numbers)

    forward.register_autograd(differentiate, setup_context=remember)
    forward.register_fake(
        lambda q, k, v, *_: (v.new_empty(v.shape), v.new_empty(v.shape[1], v.shape[0], dtype=torch.float32))
    )
    backward.register_fake(lambda *inputs: tuple(x.new_empty(x.shape) for x in inputs[3 : 3 + trained]))


_connect(_bias, _bias_backward, trained=4)
_connect(_linear, _linear_backward, trained=3)


class _Fused(Backend):
    library = Library(
        "triton",
        "triton",
        "pip install triton",
        "A CUDA build of torch for Linux brings it. It needs a C compiler on the PATH.",
    )

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        return varlen.unpad(lengths, problem.device)

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        return varlen.planned(plan, lengths, problem.device)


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
        flat = (x.flatten(0, 1) for x in (q, k, v))
        output: Tensor = _bias(*flat, plan.bias, plan.cu_seqlens, plan.max_seqlen, plan.state, plan.scale)[0]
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
        output: Tensor = _linear(*(x.flatten(0, 1) for x in (q, k, v)), plan.cu_seqlens, plan.max_seqlen)[0]
        return output.view(v.shape)


BACKENDS = [FusedBias(), FusedLinear()]
