"""xformers' memory_efficient_attention, with a structured mask wherever it has one."""

import ctypes
import platform
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import (
    LAYOUT,
    Backend,
    Library,
    Limits,
    Plan,
    UnavailableError,
    keywords,
    repeat_kv,
    require_one_launch,
    torch_cuda,
)
from attnbench.attention.backends import tensor_masked, varlen
from attnbench.attention.backends.flash_attn import FLASH_ATTN, FlashAttn
from attnbench.attention.backends.flash_attn_3 import FLASH_ATTN_3
from attnbench.attention.backends.flash_attn_4 import FLASH_ATTN_4_LIBRARY
from attnbench.attention.backends.sdpa import EFFICIENT, FLASH
from attnbench.attention.bypass import unredirected
from attnbench.attention.layout.order import Order
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem


# Up to 2.11, torch cannot trace xformers' own backward pass with a tensor bias: its meta kernel lacks an argument.
@torch.library.custom_op("attnbench::xformers_biased", mutates_args=())
def _biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    from xformers.ops import fmha

    bias = _for_each_head(bias, q, k)
    return fmha.memory_efficient_attention_forward_requires_grad(q, k, v, bias, scale=scale, op=fmha.cutlass.FwOp)  # type: ignore[no-any-return]


@torch.library.custom_op("attnbench::xformers_biased_backward", mutates_args=())
def _biased_backward(
    d_out: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    scale: float,
    trained: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from xformers.ops import fmha

    # The public call drops the bias's gradient.
    inputs = fmha.Inputs(q, k, v, _for_each_head(bias, q, k).detach().requires_grad_(trained), scale=scale)
    found = fmha.cutlass.BwOp.apply(fmha.Context(lse, out), inputs, d_out)
    d_bias = found.db.sum_to_size(bias.shape) if trained else bias.new_empty(0)
    return found.dq.contiguous(), found.dk.contiguous(), found.dv.contiguous(), d_bias.contiguous()


@_biased.register_fake
def _biased_outputs(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _ = q.shape
    lse = q.new_empty(batch, heads, (tokens + 31) // 32 * 32, dtype=torch.float32)
    return q.new_empty(batch, tokens, heads, v.shape[3]), lse


@_biased_backward.register_fake
def _biased_gradients(*inputs: Any) -> tuple[Tensor, ...]:
    q, k, v, bias, _, trained = inputs[3:]
    return *(x.new_empty(x.shape) for x in (q, k, v)), bias.new_empty(bias.shape if trained else 0)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.scale, ctx.trained = inputs[4], inputs[3].requires_grad


def _differentiate(ctx: Any, d_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    dq, dk, dv, d_bias = _biased_backward(d_out, *ctx.saved_tensors, ctx.scale, ctx.trained)
    return dq, dk, dv, d_bias if ctx.trained else None, None


_biased.register_autograd(_differentiate, setup_context=_remember)


def _for_each_head(bias: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return bias.expand(q.shape[0], q.shape[2], q.shape[1], k.shape[1])


def _is_structured(problem: Problem) -> bool:
    if problem.features & {"bias", "mask", "neighborhood", "alibi", "mask_mod"}:
        return False
    if not problem.pattern.window:
        return True
    if problem.batching != "fixed" or problem.pattern.chunk:
        return problem.pattern.causal  # it has no block-diagonal window that looks both ways
    # Only its flash kernels train with these windows.
    has_flash = problem.half and torch.cuda.get_device_capability(problem.device) >= (8, 0)
    return has_flash and not problem.cross and problem.qk_dim == problem.v_dim and problem.qk_dim <= 256


def _suits_flash(problem: Problem) -> bool:
    return problem.half and problem.qk_dim == problem.v_dim <= 256 and _is_structured(problem)


_FEATURES = frozenset(
    {"causal", "window", "padded", "packed", "bias", "mask", "neighborhood", "dropout", "gqa", "cross", "padded_keys"}
    | {"alibi"}
)


class Xformers(Backend):
    name = "xformers"
    summary = "memory_efficient_attention, which picks a flash or a CUTLASS kernel"
    library = Library(
        "xformers",
        "xformers.ops",
        "pip install xformers==0.0.35 nvidia-cuda-runtime-cu12",
        "0.0.36 has no attention without a package that is empty on PyPI. 0.0.35 is built for x86 and CUDA 12, whose "
        "runtime is the second package. A flash-attn beside it must be 2.7.1 to 2.8.4. With a tensor mask or bias and "
        "dropout together, it does not compile whole on torch 2.11.",
    )
    limits = Limits({"cuda": _FEATURES}, head_dim_multiple=8)
    kernels = (FLASH_ATTN, FLASH_ATTN_3, FLASH, EFFICIENT)
    state_holds_shapes = False  # its masks of whole rows hold no size

    def load(self) -> None:
        with suppress(metadata.PackageNotFoundError):  # it does not look for that package's library by itself
            runtime = metadata.distribution("nvidia-cuda-runtime-cu12")
            ctypes.CDLL(str(runtime.locate_file("nvidia/cuda_runtime/lib/libcudart.so.12")))
        super().load()
        import xformers

        # It would only warn, and then refuse every call.
        if not xformers._has_cpp_library:
            cause = xformers._cpp_lib._cpp_library_load_exception.__cause__ or "they are not built"
            raise UnavailableError("broken", f"xformers' kernels do not load ({cause}): {self.install_command()}")

    def slow_paths(self, problem: Problem) -> list[str]:
        return [] if problem.half else ["fp32 rules out its flash kernels, which take bf16 or fp16"]

    def install_command(self) -> str:
        if platform.machine() != "x86_64":  # there is no wheel
            return "pip install --no-build-isolation --no-binary xformers xformers==0.0.35"
        command = super().install_command()
        return command.removesuffix(" nvidia-cuda-runtime-cu12") if torch_cuda().startswith("12") else command

    def refuse(self, problem: Problem) -> list[str]:
        if torch.cuda.get_device_capability(problem.device) > (9, 0) and not _suits_flash(problem):
            return ["its CUTLASS kernel, which a mask, a bias, fp32 or these heads need, ends with Hopper"]
        return []

    def repair_advice(self) -> str:
        if FLASH_ATTN_4_LIBRARY.version() and not FlashAttn().is_installed():
            return (
                f"It takes flash-attn-4's package for version 2, so it needs that too: {FlashAttn().install_command()}"
            )
        return super().repair_advice()

    def call_to_write(self, problem: Problem) -> str:
        if problem.features - {"causal", "dropout"}:
            return super().call_to_write(problem)
        pattern = problem.pattern
        bias = pattern.causal and "xformers.ops.LowerTriangularMask()"
        named = keywords(attn_bias=bias, p=pattern.dropout, scale=pattern.scale)
        return f"xformers.ops.memory_efficient_attention(q, k, v{named}){LAYOUT}"

    def builds_dense_mask(self, problem: Problem) -> bool:
        return not _is_structured(problem)

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        return varlen.unpad(lengths, problem.device) if _is_structured(problem) else Order()

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        if not _is_structured(problem):
            return tensor_masked.prepared(plan, problem, lengths)
        if problem.backward and _suits_flash(problem):  # FlashAttention 3 may fail without an error
            require_one_launch(self.name, lengths)
        if lengths.of_keys.batching == "fixed" and not problem.pattern.chunk:
            return replace(plan, state=_row_mask(plan))
        return _with_document_mask(varlen.planned(plan, lengths, problem.device))

    def bind(self, plan: Plan, operands: dict[str, Any]) -> Plan:
        return tensor_masked.as_one_bias(super().bind(plan, operands))

    def with_cu_seqlens(self, plan: Plan, cu_seqlens: Tensor, max_seqlen: int) -> Plan | None:
        if plan.cu_seqlens is None:
            return None
        return _with_document_mask(plan.with_documents(cu_seqlens, max_seqlen))

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        from xformers.ops import memory_efficient_attention

        batch, tokens, heads, _ = q.shape
        k, v = repeat_kv(k, heads), repeat_kv(v, heads)  # its grouped form has no backward pass
        if plan.cu_seqlens is not None:
            q, k, v = (x.flatten(0, 1)[None] for x in (q, k, v))
        if plan.bias is not None and not plan.dropout and torch.compiler.is_compiling():
            return _biased(q, k, v, plan.bias, plan.scale)[0]  # type: ignore[no-any-return]
        bias = plan.state if plan.bias is None else _for_each_head(plan.bias, q, k)
        # Already in our layout: the transpose that SDPA needs would make it attend over heads, without an error.
        output: Tensor = unredirected(memory_efficient_attention)(q, k, v, bias, p=plan.dropout, scale=plan.scale)
        return output.reshape(batch, tokens, heads, -1)


def _row_mask(plan: Plan) -> Any:
    from xformers.ops.fmha import attn_bias

    if not plan.window:
        return attn_bias.LowerTriangularMask() if plan.causal else None
    if plan.causal:
        return attn_bias.LowerTriangularFromBottomRightLocalAttentionMask(plan.window)
    return attn_bias.LocalAttentionFromBottomRightMask(plan.window - 1, plan.window - 1)


def _with_document_mask(plan: Plan) -> Plan:
    from xformers.ops.fmha import attn_bias

    # Not `from_seqlens`: its list of lengths would compile anew for each batch. The kernels read only the tensor, and
    # the list only serves to compare the queries' lengths with the keys', under a causal mask, where they are the same.
    cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k = plan.varlen_arguments
    queries = attn_bias._SeqLenInfo(cu_seqlens, max_seqlen, 0, [])
    keys = attn_bias._SeqLenInfo(cu_seqlens_k, max_seqlen_k, 0, [])
    mask = attn_bias.BlockDiagonalMask(queries, keys)
    if plan.window:
        return replace(plan, state=mask.make_local_attention(plan.window))
    return replace(plan, state=mask.make_causal() if plan.causal else mask)


BACKENDS = [Xformers()]
