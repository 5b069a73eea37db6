"""fast-transformers' CausalDotProduct."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnbench.attention.backend import Backend, Kernels, Library, Limits, Plan, torch_cuda
from attnbench.attention.backends import custom_ops
from attnbench.attention.problem import Problem

_CHUNK = 64
# Its kernels cannot be traced, and they launch on the default stream, where a CUDA graph does not capture them.
_OPAQUE: dict[str, Any] = {"mutates_args": (), "tags": (torch.Tag.cudagraph_unsafe,)}


@torch.library.custom_op("attnbench::causal_dot_product", **_OPAQUE)
def _product(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from fast_transformers.causal_product import CausalDotProduct

    product = v.new_zeros(v.shape)
    CausalDotProduct.dot[q.device.type](q.contiguous(), k.contiguous(), v.contiguous(), product)
    return product


@torch.library.custom_op("attnbench::causal_dot_product_backward", **_OPAQUE)
def _product_backward(q: Tensor, k: Tensor, v: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    from fast_transformers.causal_product import CausalDotProduct

    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    CausalDotProduct.dot_backward[q.device.type](*(x.contiguous() for x in (q, k, v, gradient)), dq, dk, dv)
    return dq, dk, dv


custom_ops.connect(_product, _product_backward)


@custom_ops.fused_on_cuda
def _as_it_takes(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """All three at once, since each compiled call costs the host a tenth of a millisecond."""
    return [x.transpose(1, 2).to(torch.float32, memory_format=torch.contiguous_format) for x in (q, k, v)]


@custom_ops.fused_on_cuda
def _normalised(product: Tensor, q: Tensor, k: Tensor) -> Tensor:
    # The running sum of the keys is taken in chunks, since one scan along a whole row leaves most of a GPU idle.
    tokens = k.shape[1]
    chunks = pad(k.float(), (0, 0, 0, 0, 0, -tokens % _CHUNK)).unflatten(1, (-1, _CHUNK))
    before = pad(chunks.sum(2)[:, :-1], (0, 0, 0, 0, 1, 0)).cumsum(1)
    # Inductor would save a slice for the backward pass with the strides of one length, and then fail at another.
    keys = (chunks.cumsum(2) + before[:, :, None]).flatten(1, 2)[:, :tokens].contiguous()
    normaliser: Tensor = (q.float() * keys).sum(-1, keepdim=True)
    return (product.transpose(1, 2) / normaliser).to(q.dtype)


class FastTransformers(Backend):
    name = "fast_transformers"
    summary = "CausalDotProduct. It is fp32 only, so the casts are timed with it"
    library = Library(
        "pytorch-fast-transformers",
        "fast_transformers.causal_product",
        "pip install pytorch-fast-transformers --no-build-isolation",
        "Its setup passes `-arch=compute_50`, which CUDA 13 rejects: there, put `NVCC_APPEND_FLAGS=-arch=compute_75` "
        "first. Without `nvcc` on the PATH it builds only its CPU kernels.",
    )
    limits = Limits(dict.fromkeys(("cpu", "cuda"), frozenset({"linear", "causal", "padded"})), only="linear")
    kernels = (Kernels("fast-transformers", r"nvidia::lmha|causal_dot_(product|backward)"),)
    computes_in_fp32 = True

    def install_command(self) -> str:
        has_old_cards = torch_cuda().startswith("12")
        return ("" if has_old_cards else "NVCC_APPEND_FLAGS=-arch=compute_75 ") + super().install_command()

    def refuse(self, problem: Problem) -> list[str]:
        from fast_transformers.causal_product import CausalDotProduct

        if not problem.pattern.causal:
            return ["its kernel is causal"]
        if CausalDotProduct.dot[problem.device.type] is None:
            return ["it was built without its CUDA kernel; build it again with nvcc on the PATH"]
        return []

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        return _normalised(_product(*_as_it_takes(q, k, v)), q, k)


BACKENDS = [FastTransformers()]
