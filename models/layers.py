"""What the reference models share."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, gelu, linear
from torch.utils.checkpoint import checkpoint

from attnbench.attention.lengths import Lengths
from attnbench.attention.module import Attention, Planner
from attnbench.attention.plan import Plan
from attnbench.attention.problem import Problem

IGNORE = -100  # the label of a token that has no target


class Blocks(nn.ModuleList):
    """A stack of blocks, each called as block(x, plan, ...)."""

    checkpointing = False

    def forward(self, x: Tensor, *shared: object) -> Tensor:
        for block in self:
            x = checkpoint(block, x, *shared, use_reentrant=False) if self.checkpointing else block(x, *shared)
        return x


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(gelu(self.up(x), approximate="tanh"))  # type: ignore[no-any-return]


class Vocabulary(nn.Embedding):
    """An embedding that is also the output layer. Its size is rounded up, since 50257 columns make a slow matmul."""

    spare_bias: Tensor

    def __init__(self, size: int, width: int) -> None:
        super().__init__(-(-size // 128) * 128, width)
        self.size = size
        # The spare ids get probability zero, so the loss is that of the true vocabulary.
        spare = torch.arange(self.num_embeddings) >= size
        self.register_buffer("spare_bias", spare * -1e4, persistent=False)

    def logits(self, x: Tensor) -> Tensor:
        return linear(x, self.weight[: self.size])

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = linear(x.flatten(0, -2), self.weight, self.spare_bias)
        total = cross_entropy(logits, labels.flatten(), ignore_index=IGNORE, reduction="sum")
        return total / (labels != IGNORE).sum().clamp(min=1)


def init_like_gpt2(model: nn.Module, layers: int) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            feeds_residual = name.endswith((".out", ".down"))
            nn.init.normal_(module.weight, std=0.02 / (2 * layers) ** 0.5 if feeds_residual else 0.02)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)


def matmul_weights(module: nn.Module) -> int:
    return sum(layer.weight.numel() for layer in module.modules() if isinstance(layer, nn.Linear))


def plan_for(model: nn.Module, problem: Problem, lengths: Lengths) -> Plan:
    """A plan with the backend that `use` chose, for calls from outside the benchmark."""
    weight = next(model.parameters())
    device = weight.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else weight.dtype
    problem = replace(problem, dtype=dtype, device=device, batching=lengths.batching, backward=torch.is_grad_enabled())
    backend = next(module.backend for module in model.modules() if isinstance(module, Attention))
    return Planner(backend)(problem, lengths)
