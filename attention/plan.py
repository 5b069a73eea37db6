"""What a backend prepares before the layers run."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from attnbench.attention.order import Order
from attnbench.attention.pattern import Pattern

if TYPE_CHECKING:
    from attnbench.attention.backend import Backend


@dataclass(frozen=True)
class Plan:
    """The last argument of a backend's call. It holds no document lengths, so new ones need no new graph."""

    backend: "Backend"
    pattern: Pattern
    order: Order
    causal: bool
    window: int | None
    scale: float
    dropout: float
    dtype: torch.dtype
    max_length: int  # no document is longer
    offsets: Tensor | None = None  # int32 bounds of the documents in the flattened batch
    mask: Tensor | None = None  # True where a query sees a key; broadcasts to [batch, heads, queries, keys]
    bias: Tensor | None = None  # added to the scaled scores; broadcasts likewise
    buckets: Tensor | None = None  # the bias bucket of each distance
    key_order: Order | None = None  # these three where padded keys of another sequence are taken out
    key_offsets: Tensor | None = None
    max_keys: int | None = None
    state: Any = None  # the backend's own

    @property
    def orders(self) -> tuple[Order, Order, Order]:
        """Of q, k and v."""
        keys = self.order if self.key_order is None else self.key_order
        return self.order, keys, keys

    @property
    def bounds(self) -> tuple[Tensor | None, Tensor | None, int, int]:
        """As varlen kernels take them: the offsets of queries and of keys, and the most of each in a document."""
        if self.max_keys is None:
            return self.offsets, self.offsets, self.max_length, self.max_length
        return self.offsets, self.key_offsets, self.max_length, self.max_keys

    def bind(self, bias: Tensor | None = None, mask: Tensor | None = None) -> "Plan":
        """Add this forward pass's bias (a bucket table, or dense) and mask. Once a pass, not once a layer."""
        if (bias is None) != (self.pattern.bias is None) or (mask is not None) != self.pattern.masked:
            raise ValueError(f"the bias and mask passed are not those that {self.pattern} announces")
        return self if bias is None and mask is None else self.backend.bind(self, bias, mask)
