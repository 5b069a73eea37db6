"""GPT-2, with grouped KV heads and today's attention patterns as options."""

from functools import partial

import torch
from torch import Tensor, nn

from attnbench.attention import Lengths, Plan
from attnbench.attention.flops import forward_flops
from attnbench.attention.problem import Problem
from attnbench.models.fast.loss import IGNORE
from attnbench.models.layers import (
    Block,
    Blocks,
    Model,
    SelfAttention,
    Vocabulary,
    init_like_gpt2,
    matmul_weights,
    plan_for,
)
from attnbench.models.settings import GPT2Settings
from attnbench.user_code import mod_named

MIN_POSITIONS = 1024


class GPT2(Model):
    def __init__(self, settings: GPT2Settings, seq_len: int = MIN_POSITIONS) -> None:
        super().__init__()
        self.settings = settings
        head_dim = settings.width // settings.heads
        load = partial(mod_named, section="model")
        pattern = settings.pattern_with(load, causal=True, window=settings.window, dropout=settings.dropout)
        self.problem = Problem(pattern, settings.heads, settings.kv_heads or settings.heads, head_dim, head_dim)

        self.vocabulary = Vocabulary(settings.vocab, settings.width)
        self.positions = nn.Embedding(max(MIN_POSITIONS, seq_len), settings.width)
        self.dropout = nn.Dropout(settings.dropout)
        self.blocks = Blocks(
            Block(SelfAttention(settings.width, self.problem), settings.dropout) for _ in range(settings.layers)
        )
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
        weights = matmul_weights(self.blocks) + self.settings.vocab * self.settings.width
        return 2 * weights * lengths.tokens + len(self.blocks) * forward_flops(self.problem, lengths)


build = GPT2
