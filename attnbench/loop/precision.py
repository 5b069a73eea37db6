"""What Lightning's precision names mean, for the passes that run outside a Trainer."""

from dataclasses import dataclass

import torch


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
