"""A training script, and a model of one's own."""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.qkv = nn.Embedding(50304, 16), nn.Linear(16, 48)

    def forward(self, input_ids, labels=None):
        q, k, v = self.qkv(self.embedding(input_ids)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).square().mean()


if __name__ == "__main__":
    Path("log.txt").write_text("started")
    model = Model()
    optimizer = torch.optim.AdamW(model.qkv.parameters())
    for _ in range(100_000):
        model(torch.randint(64, (2, int(sys.argv[1])))).backward()
        optimizer.step()
        model.zero_grad()
