"""What the linear libraries' wrappers share."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnbench.attention.compat import inductor_keeping_saved_tensors

Result = TypeVar("Result")


def connect(product: Any, backward: Any) -> None:
    """`product(q, k, v)` has v's shape, and `backward(q, k, v, gradient)` gives the three gradients."""
    product.register_fake(lambda q, k, v: v.new_empty(v.shape))
    backward.register_fake(lambda q, k, v, gradient: tuple(x.new_empty(x.shape) for x in (q, k, v)))
    product.register_autograd(
        lambda ctx, gradient: backward(*ctx.saved_tensors, gradient),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )


def fused_on_cuda(function: Callable[..., Result]) -> Callable[..., Result]:
    """Compile a few elementwise steps even in an eager model, where each would be a pass over a large tensor."""
    compiled = cache(lambda: torch.compile(function, backend=inductor_keeping_saved_tensors))

    def call(*tensors: Tensor) -> Result:
        if torch.compiler.is_compiling() or not tensors[0].is_cuda:
            return function(*tensors)
        return compiled()(*tensors)

    return call
