"""Autocast's copies of a block's weights, in one launch. One by one they are a sixth of a step's launches."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

Weights = tuple[Tensor, Tensor]  # and bias


def _copies(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor in tensors]
    torch._foreach_copy_(copies, list(tensors))
    return tuple(copies)


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        context.dtype = tensors[0].dtype
        return _copies(tensors, dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_copies(gradients, context.dtype)


def compute_dtype(x: Tensor) -> torch.dtype:
    """That of a matmul with x."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def autocast_together(*layers: nn.Linear) -> list[Weights]:
    tensors = [tensor for layer in layers for tensor in (layer.weight, layer.bias)]
    dtype = compute_dtype(tensors[0])
    # Traced, _Cast gets zeros for gradients (torch 2.11 to 2.13).
    if dtype != tensors[0].dtype and not torch.compiler.is_compiling():
        tensors = _Cast.apply(dtype, *tensors)  # type: ignore[no-untyped-call]
    return [(tensors[n], tensors[n + 1]) for n in range(0, len(tensors), 2)]
