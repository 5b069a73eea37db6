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
    state: Any = None  # the backend's own

    def bind(self, bias: Tensor | None = None, mask: Tensor | None = None) -> "Plan":
        """Add this forward pass's bias (a bucket table, or dense) and mask. Once a pass, not once a layer."""
        if (bias is None) != (self.pattern.bias is None) or (mask is not None) != self.pattern.masked:
            raise ValueError(f"the bias and mask passed are not those that {self.pattern} announces")
        return self if bias is None and mask is None else self.backend.bind(self, bias, mask)
