"""Weights can be NaN while the loss is not, as where a script guards it with `nan_to_num`, or has none that we see."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from attnbench.attention.check.case import RuinedWeightsError


def require_finite_weights(optimizers: Sequence[Optimizer]) -> None:
    """This waits for the device, so it belongs between windows."""
    with torch.no_grad():
        # A NaN spreads into the maximum, which needs no copy. A fixed -inf is sound, as in a CRF's transitions.
        largest = [weight.max() for weight in _trained(optimizers)]
    if ruined := sum(not float(x) < math.inf for x in largest):
        raise RuinedWeightsError(f"{ruined} of the {len(largest)} trained weight tensors are no longer finite")


def _trained(optimizers: Sequence[Optimizer]) -> Iterator[Tensor]:
    for optimizer in optimizers:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]
        # One that has never been updated may be unused, and hold whatever `torch.empty` gave it.
        for weight in [x for x in weights if x in optimizer.state] or weights:
            own = getattr(weight, "_local_tensor", weight)
            if own.numel() and own.layout == torch.strided and own.is_floating_point() and own.element_size() > 1:
                yield own
