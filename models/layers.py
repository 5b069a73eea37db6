"""What the built-in models share."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.utils.checkpoint import checkpoint

from attnbench.attention.backend import Plan, Planner, split_heads
from attnbench.attention.lengths import Lengths
from attnbench.attention.module import Attention
from attnbench.attention.problem import Problem
from attnbench.models.fast.casting import Weights, autocast_together, compute_dtype
from attnbench.models.fast.folding import folded, gelu, standardise
from attnbench.models.fast.loss import IGNORE, summed_loss

MASKED_SHARE = 0.15  # of the tokens, in masked-token training

Norm = Callable[[Tensor], Tensor]


class Blocks(nn.ModuleList):
    """A stack of blocks, each called as block(x, plan, ...)."""

    checkpointing = False

    def forward(self, x: Tensor, *shared: object) -> Tensor:
        for block in self:
            x = checkpoint(block, x, *shared, use_reentrant=False) if self.checkpointing else block(x, *shared)
        return x


class Model(nn.Module):
    """What the harness asks of a built-in model. Its `forward` gives the loss of a batch's tensors and `plan`."""

    problem: Problem
    blocks: Blocks

    def flops(self, lengths: Lengths) -> int:
        """Count the FLOPs of the matmuls in one forward pass over the real tokens."""
        raise NotImplementedError

    def before_step(self, step: int) -> None:
        """Do any upkeep between optimizer steps, outside the graph."""

    def notes(self) -> list[str]:
        """Say what a reader of this model's figures should know."""
        return []


class SelfAttention(nn.Module):
    def __init__(self, width: int, problem: Problem, features: nn.Module | None = None) -> None:
        """`features` maps (q, k) to what attention gets in their place."""
        super().__init__()
        self.width, self.head_dim = width, problem.v_dim
        self.kv_heads = problem.kv_heads
        self.qkv = nn.Linear(width, (problem.heads + 2 * problem.kv_heads) * self.head_dim)
        self.features = features
        self.attend = Attention(problem.pattern)
        self.sinks = nn.Parameter(torch.zeros(problem.heads)) if problem.pattern.sinks else None
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, plan: Plan, qkv: Weights, out: Weights) -> Tensor:
        heads = linear(x, *qkv).unflatten(-1, (-1, self.head_dim))
        if self.sinks is not None:
            plan = plan.bind(sinks=self.sinks)
        if self.features is None:
            return linear(self.attend.packed(heads, self.kv_heads, plan).flatten(2), *out)
        q, k, v = split_heads(heads, self.kv_heads)
        return linear(self.attend(*self.features(q, k), v, plan).flatten(2), *out)


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x: Tensor, up: Weights, down: Weights) -> Tensor:
        return linear(gelu(linear(x, *up)), *down)


class Block(nn.Module):
    """GPT-2's pre-norm block. x is [batch, tokens, width]."""

    def __init__(self, attention: SelfAttention, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(attention.width)
        self.attention = attention
        self.mlp_norm = nn.LayerNorm(attention.width)
        self.mlp = MLP(attention.width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, plan: Plan) -> Tensor:
        qkv, out, up, down = autocast_together(self.attention.qkv, self.attention.out, self.mlp.up, self.mlp.down)
        attention_norm: Norm = self.attention_norm
        mlp_norm: Norm = self.mlp_norm
        if torch.compiler.is_compiling():
            qkv, up = folded(self.attention_norm, self.attention.qkv), folded(self.mlp_norm, self.mlp.up)
            attention_norm = mlp_norm = standardise
        x = x + self.dropout(self.attention(attention_norm(x), plan, qkv, out))
        return x + self.dropout(self.mlp(mlp_norm(x), up, down))  # type: ignore[no-any-return]


class Vocabulary(nn.Embedding):
    """An embedding that is also the output layer. Its size is rounded up, since 50257 columns make a slow matmul."""

    def __init__(self, size: int, width: int) -> None:
        super().__init__(-(-size // 128) * 128, width)
        self.size = size

    def logits(self, x: Tensor) -> Tensor:
        return linear(x, self.weight[: self.size])

    def loss(self, x: Tensor, labels: Tensor) -> Tensor:
        total = summed_loss(x.flatten(0, -2), self.weight, labels.flatten(), self.size)
        return total / (labels != IGNORE).sum().clamp(min=1)


def at_masked(x: Tensor, masked: Tensor) -> Tensor:
    """The rows of [batch, tokens, width] at [batch, count] positions: only those need the output layer."""
    return x.gather(1, masked[..., None].expand(-1, -1, x.shape[2]))


def init_like_gpt2(model: nn.Module, layers: int) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding):
            feeds_residual = name.endswith((".out", ".down"))
            nn.init.normal_(module.weight, std=0.02 / (2 * layers) ** 0.5 if feeds_residual else 0.02)
        if isinstance(module, nn.Linear) and module.bias is not None:
            nn.init.zeros_(module.bias)


def matmul_weights(module: nn.Module) -> int:
    return sum(layer.in_features * layer.out_features for layer in module.modules() if isinstance(layer, nn.Linear))


def plan_for(model: nn.Module, problem: Problem, lengths: Lengths) -> Plan:
    """A plan with the backend that `use` chose, for calls from outside the benchmark."""
    weight = next(model.parameters())
    dtype, device = compute_dtype(weight), weight.device
    problem = replace(problem, dtype=dtype, device=device, batching=lengths.batching, backward=torch.is_grad_enabled())
    backend = next(module.router.backend for module in model.modules() if isinstance(module, Attention))
    return Planner(backend)(problem, lengths)
