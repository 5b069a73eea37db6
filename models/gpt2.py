"""GPT-2, with grouped KV heads and a sliding window as options."""

import torch
from torch import Tensor, nn

from attnbench.attention import Attention, Lengths, Pattern, Plan
from attnbench.attention.flops import forward_flops
from attnbench.attention.problem import Problem
from attnbench.models.layers import IGNORE, MLP, Blocks, Vocabulary, init_like_gpt2, matmul_weights, plan_for
from attnbench.models.settings import GPT2Settings

MIN_POSITIONS = 1024


class SelfAttention(nn.Module):
    def __init__(self, width: int, problem: Problem) -> None:
        super().__init__()
        self.head_dim = problem.qk_dim
        self.head_counts = [problem.heads, problem.kv_heads, problem.kv_heads]
        self.qkv = nn.Linear(width, sum(self.head_counts) * self.head_dim)
        self.attend = Attention(problem.pattern)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor, plan: Plan) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.head_dim)).split(self.head_counts, dim=2)
        return self.out(self.attend(q, k, v, plan).flatten(2))  # type: ignore[no-any-return]


class Block(nn.Module):
    def __init__(self, settings: GPT2Settings, problem: Problem) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(settings.width)
        self.attention = SelfAttention(settings.width, problem)
        self.mlp_norm = nn.LayerNorm(settings.width)
        self.mlp = MLP(settings.width)
        self.dropout = nn.Dropout(settings.dropout)

    def forward(self, x: Tensor, plan: Plan) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), plan))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))  # type: ignore[no-any-return]


class GPT2(nn.Module):
    def __init__(self, settings: GPT2Settings, seq_len: int = MIN_POSITIONS) -> None:
        super().__init__()
        self.settings = settings
        head_dim = settings.width // settings.heads
        pattern = Pattern(causal=True, window=settings.window, dropout=settings.dropout)
        self.problem = Problem(pattern, settings.heads, settings.kv_heads or settings.heads, head_dim, head_dim)

        self.vocabulary = Vocabulary(settings.vocab, settings.width)
        self.positions = nn.Embedding(max(MIN_POSITIONS, seq_len), settings.width)
        self.dropout = nn.Dropout(settings.dropout)
        self.blocks = Blocks(Block(settings, self.problem) for _ in range(settings.layers))
        self.norm = nn.LayerNorm(settings.width)
        init_like_gpt2(self, settings.layers)

    def hidden(self, input_ids: Tensor, positions: Tensor, plan: Plan) -> Tensor:
        """[batch, tokens] in; [rows, slots, width] out, in the plan's order."""
        x = self.vocabulary(plan.order.enter(input_ids)) + self.positions(plan.order.enter(positions))
        return self.norm(self.blocks(self.dropout(x), plan))  # type: ignore[no-any-return]

    def forward(self, input_ids: Tensor, positions: Tensor, labels: Tensor, plan: Plan) -> Tensor:
        """The mean loss. `labels` holds each token's successor."""
        return self.vocabulary.loss(self.hidden(input_ids, positions, plan), plan.order.enter(labels, fill=IGNORE))

    def logits(self, input_ids: Tensor) -> Tensor:
        """[batch, tokens, vocab], for rows without padding."""
        plan = plan_for(self, self.problem, Lengths.fixed(len(input_ids), input_ids.shape[1]))
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        return self.vocabulary.logits(self.hidden(input_ids, positions, plan))

    def flops(self, lengths: Lengths) -> int:
        """Of the matmuls in one forward pass over the real tokens."""
        weights = matmul_weights(self.blocks) + self.settings.vocab * self.settings.width
        return 2 * weights * lengths.tokens + len(self.blocks) * forward_flops(self.problem, lengths)


build = GPT2
