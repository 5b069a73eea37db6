"""T5's encoder, trained to fill in masked tokens."""

import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from attnbench.attention import Attention, Buckets, Lengths, Pattern, Plan
from attnbench.attention.flops import forward_flops
from attnbench.attention.problem import Problem
from attnbench.models.fast.folding import gelu
from attnbench.models.layers import MASKED_SHARE, Blocks, Model, Vocabulary, at_masked, matmul_weights, plan_for
from attnbench.models.settings import T5Settings

Rotation = tuple[Tensor, Tensor]


def rotation(positions: Tensor, head_dim: int) -> Rotation:
    """Cosines and sines, each [batch, tokens, 1, head_dim / 2]."""
    exponents = torch.arange(0, head_dim, 2, device=positions.device, dtype=torch.float32) / head_dim
    angles = positions[..., None, None] * 10_000**-exponents
    return angles.cos(), angles.sin()


def rotate(x: Tensor, by: Rotation) -> Tensor:
    (a, b), (cos, sin) = x.chunk(2, dim=-1), by
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, settings: T5Settings, pattern: Pattern) -> None:
        super().__init__()
        width, inner = settings.width, settings.heads * settings.head_dim
        hidden = settings.mlp_width or 4 * width
        self.head_dim, self.gated = settings.head_dim, settings.activation == "gated_gelu"
        self.attention_norm = nn.RMSNorm(width, eps=1e-6)
        self.qkv = nn.Linear(width, 3 * inner, bias=False)
        self.attend = Attention(pattern)
        self.out = nn.Linear(inner, width, bias=False)
        self.mlp_norm = nn.RMSNorm(width, eps=1e-6)
        self.up = nn.Linear(width, 2 * hidden if self.gated else hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)
        self.dropout = nn.Dropout(settings.dropout)
        for layer in (self.qkv, self.out, self.up, self.down):
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
        # T5 does not scale its scores. Its queries start out smaller instead.
        nn.init.normal_(self.qkv.weight[:inner], std=(width * settings.head_dim) ** -0.5)

    def forward(self, x: Tensor, plan: Plan, turn: Rotation | None) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.head_dim))
        if turn is None:
            attended = self.attend.packed(qkv, qkv.shape[2] // 3, plan)
        else:
            q, k, v = qkv.chunk(3, dim=2)
            attended = self.attend(rotate(q, turn), rotate(k, turn), v, plan)
        x = x + self.dropout(self.out(attended.flatten(2)))
        hidden = self.up(self.mlp_norm(x))
        if self.gated:
            gate, hidden = hidden.chunk(2, dim=-1)
            hidden = gelu(gate) * hidden
        else:
            hidden = relu(hidden)
        return x + self.dropout(self.down(self.dropout(hidden)))  # type: ignore[no-any-return]


class T5Encoder(Model):
    def __init__(self, settings: T5Settings) -> None:
        super().__init__()
        self.settings = settings
        buckets = Buckets(settings.buckets, settings.max_distance) if settings.position == "bias" else None
        pattern = Pattern(bias=buckets, scale=1.0, dropout=settings.dropout)
        self.problem = Problem(pattern, settings.heads, settings.heads, settings.head_dim, settings.head_dim)

        self.vocabulary = Vocabulary(settings.vocab, settings.width)
        table = torch.randn(settings.buckets, settings.heads) * settings.width**-0.5
        self.bias_table = nn.Parameter(table) if buckets else None  # one for all layers
        self.dropout = nn.Dropout(settings.dropout)
        self.blocks = Blocks(Block(settings, pattern) for _ in range(settings.layers))
        self.norm = nn.RMSNorm(settings.width, eps=1e-6)

    def hidden(self, input_ids: Tensor, positions: Tensor, plan: Plan) -> Tensor:
        """[batch, tokens] in, [batch, tokens, width] out."""
        x = self.dropout(self.vocabulary(plan.order.enter(input_ids)))
        turn = (
            rotation(plan.order.enter(positions), self.settings.head_dim) if self.settings.position == "rope" else None
        )
        x = self.blocks(x, plan.bind(self.bias_table), turn)
        return plan.order.leave(self.dropout(self.norm(x)))

    def forward(self, input_ids: Tensor, positions: Tensor, masked: Tensor, labels: Tensor, plan: Plan) -> Tensor:
        """The mean loss. `labels` holds the tokens that were at the places `masked`; both are [batch, count]."""
        x = at_masked(self.hidden(input_ids, positions, plan), masked)
        return self.vocabulary.loss(x * self.settings.width**-0.5, labels)

    def encode(self, input_ids: Tensor, lengths: list[int] | None = None) -> Tensor:
        """The last hidden state, for rows that are padded on the right beyond `lengths`."""
        rows, width = input_ids.shape
        plan = plan_for(self, self.problem, Lengths.padded(lengths, width) if lengths else Lengths.fixed(rows, width))
        return self.hidden(input_ids, torch.arange(width, device=input_ids.device).expand(rows, -1), plan)

    def flops(self, lengths: Lengths) -> int:
        weights = matmul_weights(self.blocks) + round(MASKED_SHARE * self.settings.vocab * self.settings.width)
        return 2 * weights * lengths.tokens + len(self.blocks) * forward_flops(self.problem, lengths)


def build(settings: T5Settings, seq_len: int) -> T5Encoder:
    return T5Encoder(settings)
