"""A model whose layers take turns: one has T5's trained bias, and the next is plain. See two_kinds.yaml."""

import torch
from torch import Tensor, nn

from attnbench.attention import Attention, Buckets, Pattern

HEAD_DIM = 64


class Layer(nn.Module):
    def __init__(self, heads: int, *, biased: bool) -> None:
        super().__init__()
        width, buckets = heads * HEAD_DIM, Buckets()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.attention = Attention(Pattern(bias=buckets if biased else None))
        self.bias = nn.Parameter(torch.randn(buckets.count, heads)) if biased else None

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        attended: Tensor = self.out(self.attention(q, k, v, bias=self.bias).flatten(2))
        return x + attended


class Model(nn.Module):
    def __init__(self, heads: int = 12, layers: int = 4) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(256, heads * HEAD_DIM), nn.Linear(heads * HEAD_DIM, 256)
        self.layers = nn.Sequential(*(Layer(heads, biased=number % 2 == 0) for number in range(layers)))

    def forward(self, input_ids: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.layers(self.embedding(input_ids)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
