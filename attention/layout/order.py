"""The order in which a backend wants its tokens. A model enters it once, around its whole stack of blocks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnbench.attention.lengths import Lengths


class Order:
    """The order in which a backend wants its tokens. The default leaves them where they are."""

    def enter(self, x: Tensor, fill: float | None = None) -> Tensor:
        """Rearrange [batch, tokens, ...]. New padding slots hold `fill`, or else a copy of some token."""
        return x

    def leave(self, x: Tensor) -> Tensor:
        """Undo `enter`. What padding holds afterwards means nothing."""
        return x


@dataclass(frozen=True)
class Gathered(Order):
    sources: Tensor  # [rows, slots]: the flat index of each slot's token
    padding: Tensor  # [rows, slots]
    homes: Tensor  # [batch, tokens]: the flat index of each token's slot

    def enter(self, x: Tensor, fill: float | None = None) -> Tensor:
        x = _gather(x, self.sources)
        return x if fill is None else x.masked_fill(self.padding.view(*x.shape[:2], *[1] * (x.ndim - 2)), fill)

    def leave(self, x: Tensor) -> Tensor:
        return _gather(x, self.homes)


def _gather(x: Tensor, index: Tensor) -> Tensor:
    return x.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, *x.shape[2:])


def upload(x: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it: a copy from unpinned memory would."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and x.is_cpu else x.to(device)


def gathered(sources: Tensor, lengths: Lengths, device: torch.device) -> Gathered:
    """The order with these [rows, slots] of flat token indices, in which -1 is padding."""
    padding = sources < 0
    slots = (~padding).flatten().nonzero()[:, 0]
    homes = torch.zeros(lengths.slots, dtype=torch.long).index_copy_(0, sources.flatten()[slots], slots)
    return Gathered(*(upload(x, device) for x in (sources.clamp(min=0), padding, homes.view(-1, lengths.width))))
