"""What Lightning's precision names mean, for the passes that run outside a Trainer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn


@dataclass(frozen=True)
class Precision:
    weights: torch.dtype
    compute: torch.dtype

    def autocast(self, device: torch.device) -> torch.autocast:
        mixed = self.compute != self.weights
        # Without the cache, as Lightning has it: the compiled graph must be the same in both.
        return torch.autocast(device.type, self.compute if mixed else None, enabled=mixed, cache_enabled=False)


PRECISIONS = {
    "32-true": Precision(torch.float32, torch.float32),
    "bf16-mixed": Precision(torch.float32, torch.bfloat16),
    "16-mixed": Precision(torch.float32, torch.float16),
    "bf16-true": Precision(torch.bfloat16, torch.bfloat16),
}


@contextmanager
def exact_frequencies(module: nn.Module) -> Iterator[None]:
    """Undo a cast of RoPE's frequencies. In bf16, the phases at position 8,000 would be off by whole radians."""
    owners = ((owner, name, x) for owner in module.modules() for name, x in owner.named_buffers(recurse=False))
    kept = [(owner, name, x) for owner, name, x in owners if "inv_freq" in name]
    yield
    for owner, name, x in kept:
        setattr(owner, name, x)
