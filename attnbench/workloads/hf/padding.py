"""What the padded positions of a transformers model hold, which matters if its loss reads them.

A backend that gets lengths leaves them undefined. transformers' own attentions give them these outputs:

| attention | a padded query that has real keys to see | one that has none, as on the left of a causal model |
| sdpa      | attends to them                          | zeros                                               |
| eager     | attends to them                          | the mean of all values                              |
| flash     | zeros                                    | zeros                                               |
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from attnbench.attention.backend import UnavailableError
from attnbench.models.fast.loss import IGNORE

_READS_PADDING = (
    "the loss reads padded positions, and this backend leaves those out. Set the labels that they predict to -100, "
    "or choose a backend that takes masks, such as sdpa or flex"
)


@dataclass(frozen=True)
class Padding:
    real: Tensor  # [rows, tokens]
    is_on_the_left_only: bool

    def holds_zeros(self, their_attention: str, *, causal: bool) -> bool:
        return "flash" in their_attention or (their_attention != "eager" and causal and self.is_on_the_left_only)

    def stop_if_read(self, outputs: Any, backend: str) -> None:
        """Raise an error in the backward pass if a gradient reaches a padded position of these outputs."""

        def look(gradient: Tensor) -> None:
            if gradient.masked_fill(self.real[..., None], 0).nan_to_num(0, 0, 0).any():  # an overflow is no reading
                raise UnavailableError("unsupported", _READS_PADDING, backend=backend)

        for x in tree_leaves(outputs):
            if isinstance(x, Tensor) and x.requires_grad and x.ndim == 3 and x.shape[:2] == self.real.shape:
                x.register_hook(look)


def as_eager_masks(mask: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, torch.finfo(dtype).min)


def labels_read_padding(batch: dict[str, Any], *, shifted: bool) -> bool:
    """`shifted` says that each position predicts the next one's label."""
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if not isinstance(mask, Tensor) or not isinstance(labels, Tensor) or mask.shape != labels.shape or mask.ndim != 2:
        return False
    counted = labels != IGNORE
    return bool((counted[:, 1:] & (mask[:, :-1] == 0) if shifted else counted & (mask == 0)).any())
