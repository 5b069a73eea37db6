"""torch.nn.functional.scaled_dot_product_attention: as it chooses, or with one kernel forced."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnbench.attention.backend import Backend, Kernels, Limits, Plan, differ, keywords, padded_heads, repeat_kv
from attnbench.attention.backends import tensor_masked
from attnbench.attention.compat import sdpa_choice, torch_sdpa
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

_GRAPH_KEY_LACKS_GRADIENT = torch.__version__ < "2.16"

FLASH = Kernels("flash", r"pytorch_flash::")
CUDNN = Kernels("cuDNN", r"cudnn.*(sdpa|fmha|flash)")
EFFICIENT = Kernels("efficient", r"fmha_cutlass[FB]")
CPU_FLASH = Kernels("CPU flash", r"^aten::_scaled_dot_product_flash_attention_for_cpu")
MATH = Kernels(
    "math",
    r"^aten::_scaled_dot_product_attention_math$",
    fallback="SDPA ran its unfused math kernel, which holds the whole score matrix",
)
FLASH_2_HEADS = (32, 64, 96, 128, 192, 256)
FUSED_KERNELS = (FLASH, CUDNN, EFFICIENT, CPU_FLASH)
# What a kernel does once it takes a mask tensor.
_MASKED = frozenset(
    {"causal", "window", "padded", "packed", "mask", "neighborhood", "gqa", "cross", "padded_keys", "alibi"}
)
_SOFTMAX = _MASKED | {"bias", "dropout"}
_CAN_USE = {
    SDPBackend.FLASH_ATTENTION: cuda.can_use_flash_attention,
    SDPBackend.CUDNN_ATTENTION: cuda.can_use_cudnn_attention,
    SDPBackend.EFFICIENT_ATTENTION: cuda.can_use_efficient_attention,
}


def needs_tensor_mask(problem: Problem) -> bool:
    """Whether SDPA needs its `attn_mask`, which also carries a bias."""
    return problem.needs_mask or problem.pattern.bias is not None or bool(problem.pattern.alibi)


def _sample(problem: Problem, kv_heads: int) -> tuple[Tensor, Tensor, Tensor, Tensor | None, float, bool, bool]:
    """Small arguments of the problem's kind: q, k, v, attn_mask, dropout_p, is_causal and enable_gqa."""
    keys, masked = 256 if problem.cross else 128, needs_tensor_mask(problem)
    shapes = [(problem.heads, 128, problem.qk_dim), (kv_heads, keys, problem.qk_dim), (kv_heads, keys, problem.v_dim)]
    q, k, v = (
        torch.empty(1, *shape, dtype=problem.dtype, device=problem.device, requires_grad=problem.backward)
        for shape in shapes
    )
    trained = problem.backward and "bias" in problem.features
    mask = q.new_zeros(1, 1, 128, keys, requires_grad=trained) if masked else None
    return q, k, v, mask, problem.pattern.dropout, problem.pattern.causal and not masked, kv_heads != problem.heads


@cache
def _takes_groups(problem: Problem, kernel: SDPBackend | None) -> bool:
    *arguments, grouped = sample = _sample(problem, problem.kv_heads)
    with torch.set_grad_enabled(problem.backward):
        if kernel is None:
            return bool(sdpa_choice(*arguments, enable_gqa=grouped) != SDPBackend.MATH.value)  # type: ignore[arg-type]
        with sdpa_kernel(kernel):
            return _CAN_USE[kernel](cuda.SDPAParams(*sample), False)


class Sdpa(Backend):
    state_holds_shapes = False  # it only says whether to repeat the KV heads

    def __init__(
        self, name: str, summary: str, kernel: SDPBackend | None, limits: Limits, kernels: Sequence[Kernels]
    ) -> None:
        self.name, self.summary, self.kernel, self.limits, self.kernels = name, summary, kernel, limits, kernels
        self.computes_in_fp32 = kernel == SDPBackend.MATH

    def refuse(self, problem: Problem) -> list[str]:
        if problem.device.type != "cuda" or self.kernel is None or self.kernel not in _CAN_USE:
            return []
        if needs_tensor_mask(problem) and self.kernel == SDPBackend.FLASH_ATTENTION:
            return ["it takes no mask, which padding needs unless attention is causal"]
        # What each kernel takes depends on the card and on the release, so torch is asked.
        params = cuda.SDPAParams(*_sample(problem, problem.heads if self._repeats_kv(problem) else problem.kv_heads))
        with warnings.catch_warnings(record=True) as said, sdpa_kernel(self.kernel):
            warnings.simplefilter("always")
            if _CAN_USE[self.kernel](params, True):
                return []
        return [str(warning.message).partition(" (Triggered")[0] for warning in said] or ["PyTorch rules it out"]

    def slow_paths(self, problem: Problem) -> list[str]:
        if self.kernel == SDPBackend.FLASH_ATTENTION and problem.device.type == "cuda":
            return padded_heads(problem, FLASH_2_HEADS)
        if self.kernel is not None:
            return []
        size = max(problem.qk_dim, problem.v_dim)
        if problem.device.type == "cuda":
            causes = {"fp32": not problem.half, f"the head size {size}": size > 256}
            return [f"{cause} rules out its flash and cuDNN kernels" for cause, holds in causes.items() if holds]
        causes = {
            "dropout": problem.pattern.dropout > 0,
            "a trained bias": "bias" in problem.features and problem.backward,
            f"a head size of {problem.qk_dim} for queries and {problem.v_dim} for values": problem.qk_dim
            != problem.v_dim,
        }
        return [f"on CPU, {cause} rules out its fused kernel" for cause, holds in causes.items() if holds]

    def _repeats_kv(self, problem: Problem) -> bool:
        """Whether grouped heads would shut out the kernel, or make SDPA's own choice sink to the math kernel."""
        if problem.device.type != "cuda" or problem.heads == problem.kv_heads or self.kernel == SDPBackend.MATH:
            return False
        return not _takes_groups(problem, self.kernel)

    def call_to_write(self, problem: Problem) -> str:
        pattern, masked = problem.pattern, needs_tensor_mask(problem)
        named = keywords(
            attn_mask=masked and "mask",
            dropout_p=pattern.dropout,
            is_causal=pattern.causal and not masked,
            scale=pattern.scale,
            enable_gqa=problem.heads != problem.kv_heads and not self._repeats_kv(problem),
        )
        forced = f"with sdpa_kernel(SDPBackend.{self.kernel.name}): " if self.kernel else ""
        return f"{forced}y = F.scaled_dot_product_attention(q, k, v{named})  # [batch, heads, tokens, head_dim]"

    def builds_dense_mask(self, problem: Problem) -> bool:
        return needs_tensor_mask(problem)

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        plan = replace(plan, state=self._repeats_kv(problem))
        return tensor_masked.prepared(plan, problem, lengths) if needs_tensor_mask(problem) else plan

    def bind(self, plan: Plan, operands: dict[str, Any]) -> Plan:
        return tensor_masked.as_one_bias(super().bind(plan, operands))

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        if self.kernel is None:
            output = _attend(q, k, v, plan)
        else:
            # Entered here and not around the model: the compile cache's key only sees what is inside the graph.
            with sdpa_kernel(self.kernel):
                output = _attend(q, k, v, plan)
        if output.requires_grad and self.kernel in (None, SDPBackend.CUDNN_ATTENTION) and _needs_one_layout(output):
            return _with_contiguous_gradient(output)
        return output


def _needs_one_layout(output: Tensor) -> bool:
    """torch reuses cuDNN's backward graph for equal q, k and v, and reads each gradient with the first one's strides.

    The check and the model share a process, so one of them would get wrong gradients if their layouts differed.
    """
    return _GRAPH_KEY_LACKS_GRADIENT and output.is_cuda and output.dtype != torch.float32


class _ContiguousGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, output: Tensor) -> Tensor:
        return output.view_as(output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous()


def _with_contiguous_gradient(output: Tensor) -> Tensor:
    """Make the output's gradient contiguous. A hook is cheaper and works under torch.func, but breaks a graph."""
    if torch.compiler.is_compiling():
        return _ContiguousGradient.apply(output)  # type: ignore[no-any-return,no-untyped-call]
    output.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
    return output


def _attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    heads = q.shape[2]
    if plan.state:
        k, v = repeat_kv(k, heads), repeat_kv(v, heads)
    return torch_sdpa(
        q.transpose(1, 2),
        k.transpose(1, 2),
        v.transpose(1, 2),
        attn_mask=plan.bias,
        dropout_p=plan.dropout,
        is_causal=plan.causal and plan.bias is None,
        scale=plan.scale,
        enable_gqa=differ(k.shape[2], heads),
    ).transpose(1, 2)


_ANYWHERE = Limits({"cpu": _SOFTMAX, "cuda": _SOFTMAX})
_FLASH = Limits(
    {"cpu": _MASKED, "cuda": {"causal", "padded", "dropout", "gqa", "cross"}},
    half_on_cuda=True,
    equal_head_dims=True,
    capability=(8, 0),
)
_CUDNN = Limits({"cuda": _MASKED | {"dropout"}}, half_on_cuda=True, head_dim_multiple=8, capability=(8, 0))

BACKENDS = [
    Sdpa("sdpa", "the kernel that PyTorch picks by itself", None, _ANYWHERE, FUSED_KERNELS),
    Sdpa("sdpa_flash", "PyTorch's FlashAttention 2", SDPBackend.FLASH_ATTENTION, _FLASH, [FLASH, CPU_FLASH]),
    Sdpa("sdpa_cudnn", "cuDNN's fused attention", SDPBackend.CUDNN_ATTENTION, _CUDNN, [CUDNN]),
    Sdpa(
        "sdpa_efficient",
        "PyTorch's memory-efficient kernel",
        SDPBackend.EFFICIENT_ATTENTION,
        Limits({"cuda": _SOFTMAX}),
        [EFFICIENT],
    ),
    Sdpa("sdpa_math", "PyTorch's unfused formula, in fp32", SDPBackend.MATH, _ANYWHERE, [MATH]),
]
