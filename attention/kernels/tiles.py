"""What the kernels share: their link to autograd, tile sizes, and moving the rows of one head of one document."""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROOMY_BYTES = 200 << 10


def connect(forward: Any, backward: Any, trained: int) -> None:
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


class Tiles(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    registers: int | None = None  # a cap, so that more programs share a processor

    @property
    def launch(self) -> dict[str, int | None]:
        options = {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}
        return {"ROWS": self.rows, "COLUMNS": self.columns, **options}


@cache
def is_roomy(device: torch.device) -> bool:
    """Whether a block may use as much shared memory as on Hopper, where the tiles were tuned."""
    if device.type != "cuda":
        return True  # Triton's interpreter
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor >= _ROOMY_BYTES


def padded(channels: int) -> int:
    """The size of a tile that holds them."""
    return max(16, 1 << (channels - 1).bit_length())


def strided(*tensors: Tensor) -> list[tuple[Tensor, int, int]]:
    """List each tensor with its token and head strides, as the kernels take them."""
    dense_rows = (x if x.stride(2) == 1 else x.contiguous() for x in tensors)
    return [(x, x.stride(0), x.stride(1)) for x in dense_rows]


@triton.jit
def document(cu_seqlens: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its first token, and its length."""
    start = tl.load(cu_seqlens + number)
    return start.to(tl.int64), tl.load(cu_seqlens + number + 1) - start


@triton.jit
def locate(tensor: tl.tuple, start: tl.tensor, head: tl.tensor) -> tl.tuple:
    """The address of a document's first row in one head, and the stride of its rows."""
    return tensor[0] + start * tensor[1] + head.to(tl.int64) * tensor[2], tensor[1]


@triton.jit
def _tile(
    rows: tl.tuple, first: tl.tensor, length: tl.tensor, channels: tl.tensor, SIZE: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row = tl.arange(0, SIZE)[:, None]
    addresses = rows[0] + tl.cast(first, tl.int64) * rows[1] + (row * rows[1] + channels[None, :])
    return addresses, (row < length - first) & (channels[None, :] < DIM)


@triton.jit
def load(
    rows: tl.tuple, first: tl.tensor, length: tl.tensor, channels: tl.tensor, SIZE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """SIZE rows from `first` on, with zeros beyond the document's end and beyond DIM channels."""
    addresses, inside = _tile(rows, first, length, channels, SIZE, DIM)
    return tl.load(addresses, mask=inside, other=0.0)


@triton.jit
def store(
    rows: tl.tuple, first: tl.tensor, length: tl.tensor, channels: tl.tensor, values: tl.tensor, DIM: tl.constexpr
) -> None:
    addresses, inside = _tile(rows, first, length, channels, values.shape[0], DIM)
    tl.store(addresses, values, mask=inside)
