"""The output layer and its cross-entropy, without ever holding all logits.

They are a language model's largest tensor. On a GPU, a slice of them is made, turned into its gradient in place, and
multiplied back at once, so the backward pass has only to scale the results.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from shutil import which
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from attnbench.models.fast.casting import compute_dtype

IGNORE = -100  # the label of a token that has no target
_LOGITS_IN_A_SLICE = 1 << 29
_kernel_allowed = ContextVar("kernel_allowed", default=True)


@cache
def has_kernel(device: torch.device) -> bool:
    # Triton builds its launcher with a C compiler, which slim images lack.
    builds = find_spec("triton") and (os.environ.get("CC") or which("gcc") or which("clang"))
    return device.type == "cuda" and bool(builds) and torch.cuda.get_device_capability(device) >= (8, 0)


@contextmanager
def plain_loss() -> Iterator[None]:
    """Switch the loss kernel off. In the check's reference, a fault of it would widen the tolerance to fit itself."""
    token = _kernel_allowed.set(False)
    try:
        yield
    finally:
        _kernel_allowed.reset(token)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _uses_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and has_kernel(device) and _kernel_allowed.get()


def summed_loss(x: Tensor, weight: Tensor, labels: Tensor, size: int) -> Tensor:
    """Sum the loss of [tokens, width] over [tokens] labels. Only the first `size` rows of `weight` are tokens."""
    dtype = compute_dtype(x)
    if not _uses_kernel(x.device, dtype):
        losses = cross_entropy(linear(x, weight[:size]), labels, ignore_index=IGNORE, reduction="none")
        return losses.sum(dtype=torch.float32)  # a sum in bf16 would have two digits
    loss: Tensor = sliced_loss(x.to(dtype), weight, labels, size, torch.is_grad_enabled())[0]
    return loss


@torch.library.custom_op("attnbench::sliced_loss", mutates_args=())
def sliced_loss(x: Tensor, weight: Tensor, labels: Tensor, size: int, backward: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, and with `backward` its gradients for x and the weight."""
    from attnbench.models.fast.loss_kernel import losses_and_gradients

    _, dx, d_weight = _outputs(x, weight, labels, size, backward)
    weight, losses = weight.to(x.dtype), x.new_empty(len(x), dtype=torch.float32)
    count = -(-len(x) * len(weight) // _LOGITS_IN_A_SLICE)
    step = -(-len(x) // (128 * count)) * 128
    buffer = x.new_empty(min(step, len(x)), len(weight))
    wide: dict[str, Any] = {} if x.dtype == torch.float32 else {"out_dtype": torch.float32}
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        logits = torch.mm(x[rows], weight.T, out=buffer[: len(x) - start])
        losses_and_gradients(logits, labels[rows].contiguous(), losses[rows], size, IGNORE, backward)
        if backward:
            torch.mm(logits, weight, out=dx[rows])
            torch.addmm(d_weight, logits.T, x[rows], beta=1 if start else 0, out=d_weight, **wide)
    return losses.sum(), dx, d_weight


@sliced_loss.register_fake
def _outputs(x: Tensor, weight: Tensor, labels: Tensor, size: int, backward: bool) -> tuple[Tensor, Tensor, Tensor]:
    d_weight = x.new_empty(weight.shape if backward else 0, dtype=torch.float32)
    return x.new_empty((), dtype=torch.float32), x.new_empty(x.shape if backward else 0), d_weight


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.weight_dtype = inputs[1].dtype
    ctx.set_materialize_grads(False)


def _scale(ctx: Any, d_loss: Tensor, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    dx, d_weight = ctx.saved_tensors
    return (dx.float() * d_loss).to(dx.dtype), (d_weight * d_loss).to(ctx.weight_dtype), None, None, None


sliced_loss.register_autograd(_scale, setup_context=_remember)
