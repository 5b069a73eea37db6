"""What the linear libraries' custom ops share."""

from typing import Any


def connect(product: Any, backward: Any) -> None:
    """`product(q, k, v)` has v's shape, and `backward(q, k, v, gradient)` gives the three gradients."""
    product.register_fake(lambda q, k, v: v.new_empty(v.shape))
    backward.register_fake(lambda q, k, v, gradient: tuple(x.new_empty(x.shape) for x in (q, k, v)))
    product.register_autograd(
        lambda ctx, gradient: backward(*ctx.saved_tensors, gradient),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
