"""From T5's bucket table and boolean masks to the additive forms that kernels take."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from attnbench.attention.layout.order import upload
from attnbench.attention.pattern import Buckets


@cache
def bucket_of_distance(buckets: Buckets, width: int, device: torch.device) -> Tensor:
    """The bucket of each distance from 1 - width to width - 1."""
    return upload(torch.tensor([buckets.of(distance) for distance in range(1 - width, width)]), device)


def by_distance(table: Tensor, buckets: Tensor) -> Tensor:
    """[heads, 2 * width - 1] in fp32 or better, as the gradient of each entry is a long sum."""
    return embedding(buckets, table.to(torch.promote_types(table.dtype, torch.float32))).T.contiguous()


def dense_bias(table: Tensor, buckets: Tensor, dtype: torch.dtype) -> Tensor:
    """[1, heads, width, width]. Made of shifted views, whose gradient is far cheaper than a gather's."""
    width = (buckets.shape[0] + 1) // 2
    return by_distance(table, buckets).unfold(1, width, 1).flip(1).to(dtype).contiguous()[None]


def additive(mask: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Mask and bias as one tensor to add to the scores, with rows aligned as the CUTLASS kernels need them."""
    if mask is not None:
        start = mask.new_zeros((), dtype=dtype) if bias is None else bias.to(dtype)
        bias = torch.where(mask, start, float("-inf"))
    if bias is None:
        return None
    keys, bias = bias.shape[-1], bias.to(dtype)
    if bias.stride(-1) != 1:  # as in transformers' T5. SDPA would sink to its math kernel
        bias = bias.contiguous()
    return pad(bias, (0, -keys % 8))[..., :keys] if bias.is_cuda and keys % 8 else bias


@cache
def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """The paper's: a geometric row down to 2⁻⁸ for a power of two, and for further heads the slopes in between."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(1, whole + 1), *(head + 0.5 for head in range(heads - whole))]
    return upload(torch.tensor([2 ** (-8 * step / whole) for step in steps], dtype=torch.float32), device)


def with_alibi(bias: Tensor | None, slopes: Tensor | None, width: int) -> Tensor | None:
    """Add ALiBi as a [1, heads, width, width] tensor, for kernels that take no slopes."""
    if slopes is None:
        return bias
    place = torch.arange(width, device=slopes.device)
    alibi = -slopes.view(1, -1, 1, 1) * (place[:, None] - place).abs()
    return alibi if bias is None else bias + alibi
