"""What a block does differently for the compiler: the same function, with less to store and to read.

A layer norm's gain and bias move into the next matmul's weights. The backward pass then needs only the standardised
input, which that matmul keeps anyway, and the gain's gradient is a sum over weights, not over tokens. In eager mode the
many small steps would cost more than they save.
"""

from typing import Any

import torch
from torch import Tensor, nn

from attnbench.models.fast.casting import Weights, compute_dtype

_EPSILON = 1e-5  # nn.LayerNorm's
# GELU's (1 + tanh(u)) / 2 is sigmoid(2u), which takes a third of the instructions.
_LINEAR, _CUBIC = 2 * (2 / torch.pi) ** 0.5, 2 * (2 / torch.pi) ** 0.5 * 0.044715


def folded(norm: nn.LayerNorm, layer: nn.Linear) -> Weights:
    """Make the weights with which a matmul of `standardise(x)` gives `layer(norm(x))`."""
    return layer.weight * norm.weight, layer.bias + (layer.weight * norm.bias).sum(1)


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    # Traced by torch 2.11, a Function that ends in a cast which changes nothing gives gradients of zero.
    return x if x.dtype == dtype else x.to(dtype)


class _Standardise(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
        scale = (variance + _EPSILON).rsqrt()
        y = _rounded((x - mean) * scale, dtype)
        context.save_for_backward(y, scale)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        y, scale = context.saved_tensors
        gradient, y = gradient.float(), y.float()
        return (gradient - gradient.mean(-1, keepdim=True) - y * (gradient * y).mean(-1, keepdim=True)) * scale, None


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        wide = x.float()
        return _rounded(wide * torch.sigmoid(wide * (_LINEAR + _CUBIC * wide * wide)), x.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        x: Tensor = context.saved_tensors[0].float()
        gate = torch.sigmoid(x * (_LINEAR + _CUBIC * x * x))
        slope: Tensor = gate + x * gate * (1 - gate) * (_LINEAR + 3 * _CUBIC * x * x)
        return (gradient * slope).to(gradient.dtype)


def standardise(x: Tensor) -> Tensor:
    return _Standardise.apply(x, compute_dtype(x))  # type: ignore[no-any-return,no-untyped-call]


def gelu(x: Tensor) -> Tensor:
    """Compute GELU with the tanh approximation."""
    if torch.compiler.is_compiling():
        return _Gelu.apply(x)  # type: ignore[no-any-return,no-untyped-call]
    return nn.functional.gelu(x, approximate="tanh")
