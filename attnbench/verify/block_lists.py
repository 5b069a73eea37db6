"""Tells where uncompiled flex_attention computes another function than its kernel and our backends do.

It reads only a BlockMask's `mask_mod`, and they read the lists of blocks too.
"""

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from attnbench.attention.layout.block_mask import tensor_of_block_mask
from attnbench.attention.layout.masks import Shape, mask_in_strips


def lists_matter(mask: BlockMask, shape: Shape) -> bool:
    device = mask.kv_indices.device
    by_the_mod = torch.cat(list(mask_in_strips(mask.mask_mod, shape, device)), dim=2)
    return bool((tensor_of_block_mask(mask, shape, device) != by_the_mod).any())


def as_read_uncompiled(mask: BlockMask, shape: Shape) -> BlockMask:
    """Give a mask whose lists say what this one's `mask_mod` does."""
    return create_block_mask(mask.mask_mod, *shape, device=mask.kv_indices.device)


def ignored_lists(lines: list[str]) -> str | None:
    """Say how `as_is` differs, if it has such calls at these lines."""
    return (
        f"flex_attention at {', '.join(lines)} is not compiled, and so ignores its BlockMask's lists" if lines else None
    )
