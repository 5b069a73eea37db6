"""What FlashAttention 2, 3 and 4 share: their plans, and custom ops for the versions that bring none."""

from collections.abc import Callable, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from attnbench.attention.backend import LAYOUT, Backend, Plan, keywords, split_heads
from attnbench.attention.backends import varlen
from attnbench.attention.catalog import Option
from attnbench.attention.layout.order import Order
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

FLASH_FEATURES = frozenset({"causal", "window", "padded", "packed", "gqa", "cross", "padded_keys", "softcap", "chunk"})
# Versions 2 and 4 install into one package, and 2 brings an older copy of 4's folder.
RESTORE_VERSION_4 = "pip install --force-reinstall --no-deps flash-attn-4"


class Flash(Backend):
    options = MappingProxyType({"deterministic": Option(bool, "Add up gradients in a fixed order", False)})
    public_call: str  # how this version's function, which stands for {}, is reached and gives its output

    def refuse(self, problem: Problem) -> list[str]:
        if problem.cross and problem.pattern.limits_span:
            return ["with unequal lengths it aligns its mask to the last query, and this pattern to the first"]
        return []

    def call_to_write(self, problem: Problem) -> str:
        pattern = problem.pattern
        if pattern.sinks or pattern.chunk:
            return super().call_to_write(problem)
        named = keywords(
            dropout_p=pattern.dropout,
            softmax_scale=pattern.scale,
            causal=pattern.causal,
            window_size=pattern.window and (pattern.window - 1, 0 if pattern.causal else pattern.window - 1),
            softcap=pattern.softcap,
            alibi_slopes=pattern.alibi and "slopes",
            deterministic=self.option("deterministic"),
        )
        if problem.batching == "fixed" and not problem.padded_keys:
            return f"{self.public_call.format(f'flash_attn_func(q, k, v{named})')}{LAYOUT}"
        bounds = ", ".join(f"{name}_{side}=..." for name in ("cu_seqlens", "max_seqlen") for side in "qk")
        call = self.public_call.format(f"flash_attn_varlen_func(q, k, v, {bounds}{named})")
        return f"{call}  # [real tokens, heads, head_dim]"

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        return varlen.unpad(lengths, problem.device)

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        whole_rows = lengths.of_keys.batching == "fixed" and not problem.pattern.chunk
        return plan if whole_rows else varlen.planned(plan, lengths, problem.device)


def reach(plan: Plan) -> int:
    """How many keys a query sees on a side, besides its own. -1 is for all."""
    return plan.window - 1 if plan.window else -1


class KernelArguments(NamedTuple):
    """What the forward and the backward kernel both take, besides q, k and v."""

    sinks: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    scale: float
    causal: bool
    reach: int
    softcap: float
    deterministic: bool


_OPERATORS = torch.library.Library("attnbench", "FRAGMENT")
_ARGUMENTS = (
    "Tensor? sinks, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt? max_seqlen_q, SymInt? max_seqlen_k, "
    "float scale, bool causal, SymInt reach, float softcap, bool deterministic"
)
Forward = Callable[[Sequence[Tensor], KernelArguments], tuple[Tensor, Tensor]]  # q, k and v to the output and lse
# It fills dq, dk and dv, and returns the gradient of the sinks.
Backward = Callable[[Tensor, Sequence[Tensor], Tensor, Tensor, Sequence[Tensor], KernelArguments], Tensor | None]


def with_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor]:
    """Add sinks to the result of a kernel that has none. Given these two, its backward pass is right for q, k and v."""
    whole = torch.logaddexp(lse, sinks[:, None])
    return out.mul_((lse - whole).exp().mT[..., None]), whole


def gradient_of_sinks(d_out: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    terms = (d_out * out).sum(-1, dtype=torch.float32) * (sinks[:, None] - lse).exp().mT
    return -terms.flatten(0, -2).sum(0)


def define_op(name: str, forward: Forward, backward: Backward) -> Callable[..., Tensor]:
    """Make an operator of a library's two kernels. It takes [q, k, v], or [qkv] and then gives one gradient.

    `torch.library.custom_op` would take longer to launch than the library itself. So each kernel is a bare operator,
    and an autograd function joins them. The compiler gets that function as a third operator, which it takes apart.
    """

    def unpacked(tensors: Sequence[Tensor], kv_heads: int) -> Sequence[Tensor]:
        if len(tensors) == 1:
            return split_heads(tensors[0], kv_heads)
        return [x if x.stride(-1) == 1 else x.contiguous() for x in tensors]

    def run_forward(tensors: list[Tensor], kv_heads: int, *given: Any) -> tuple[Tensor, Tensor]:
        return forward(unpacked(tensors, kv_heads), KernelArguments(*given))

    def run_backward(d_out: Tensor, out: Tensor, lse: Tensor, tensors: list[Tensor], kv_heads: int, *given: Any) -> Any:
        gradients = [x.new_empty(x.shape) for x in tensors]
        inputs, places = unpacked(tensors, kv_heads), unpacked(gradients, kv_heads)
        d_sinks = backward(d_out.contiguous(), inputs, out, lse, places, KernelArguments(*given))
        return gradients if d_sinks is None else [*gradients, d_sinks]

    def gradient_shapes(d_out: Tensor, out: Tensor, lse: Tensor, tensors: list[Tensor], _: int, *given: Any) -> Any:
        return [x.new_empty(x.shape) for x in (*tensors, given[0]) if x is not None]

    def outputs(tensors: list[Tensor], kv_heads: int, *given: Any) -> tuple[Tensor, Tensor]:
        q, _, v = unpacked(tensors, kv_heads)
        *rows, tokens, heads, _ = q.shape
        return q.new_empty(*rows, tokens, heads, v.shape[-1]), q.new_empty(*rows, heads, tokens, dtype=torch.float32)

    inputs = f"Tensor[] tensors, SymInt kv_heads, {_ARGUMENTS}"
    forward_op = _operator(f"{name}_forward", f"({inputs}) -> (Tensor, Tensor)", run_forward, outputs)
    schema = f"(Tensor d_out, Tensor out, Tensor lse, {inputs}) -> Tensor[]"
    backward_op = _operator(f"{name}_backward", schema, run_backward, gradient_shapes)

    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, settings: tuple[Any, ...], sinks: Tensor | None, *tensors: Tensor) -> Tensor:
            kv_heads, *others = ctx.settings = settings
            out, lse = forward_op(tensors, kv_heads, sinks, *others)
            ctx.save_for_backward(out, lse, sinks, *tensors)
            return out  # type: ignore[no-any-return]

        @staticmethod
        def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
            (out, lse, sinks, *tensors), (kv_heads, *others) = ctx.saved_tensors, ctx.settings
            gradients = partial(backward_op, d_out, out, lse, tensors, kv_heads, sinks, *others)
            found = _Final.apply(gradients, d_out, *tensors) if torch.is_grad_enabled() else gradients()  # type: ignore[no-untyped-call]
            return None, None if sinks is None else found[-1], *found[: len(tensors)]

    def attend(tensors: list[Tensor], kv_heads: int, sinks: Tensor | None, *others: Any) -> Tensor:
        return Attend.apply((kv_heads, *others), sinks, *tensors)  # type: ignore[no-any-return,no-untyped-call]

    whole_op = _operator(name, f"({inputs}) -> Tensor", attend)
    return lambda *arguments: (whole_op if torch.compiler.is_compiling() else attend)(*arguments)


class _Final(torch.autograd.Function):
    """Gradients that a training may differentiate again. That must fail, and not give zeros."""

    @staticmethod
    def forward(ctx: Any, gradients: Callable[[], list[Tensor]], *inputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradients())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError("FlashAttention has no second derivative")


def _operator(name: str, schema: str, run: Callable[..., Any], shapes: Callable[..., Any] | None = None) -> Any:
    """One without `shapes` is made of other operators."""
    _OPERATORS.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    _OPERATORS.impl(name, run, "CompositeExplicitAutograd" if shapes else "CompositeImplicitAutograd")
    if shapes:
        torch.library.register_fake(f"attnbench::{name}", shapes, lib=_OPERATORS)
    return getattr(torch.ops.attnbench, name).default


class FlashWithOurOp(Flash):
    """A version whose kernels a compiler can only take as a custom op of ours."""

    often_fastest = True
    op: Callable[..., Tensor]

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        return self._attend([q, k, v], k.shape[2], plan)

    def call_packed(self, qkv: Tensor, kv_heads: int, plan: Plan) -> Tensor:
        return self._attend([qkv], kv_heads, plan)

    def _attend(self, tensors: list[Tensor], kv_heads: int, plan: Plan) -> Tensor:
        options = (plan.scale, plan.causal, reach(plan), plan.softcap or 0.0, self.option("deterministic"))
        sinks = None if plan.sinks is None else plan.sinks.float().contiguous()
        if plan.cu_seqlens is None:
            return self.op(tensors, kv_heads, sinks, None, None, None, None, *options)
        output = self.op([x.flatten(0, 1) for x in tensors], kv_heads, sinks, *plan.varlen_arguments, *options)
        return output.view(*tensors[0].shape[:2], *output.shape[1:])
