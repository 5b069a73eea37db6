"""Trains a head, with dropout, on what flex_attention gives. On CPU that has no backward pass."""

import sys

import torch
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

attend = torch.compile(flex_attention, backend="aot_eager") if "--compile" in sys.argv else flex_attention
causal = create_block_mask(lambda row, head, query, key: query >= key, None, None, 32, 32, device="cpu")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Dropout(0.1), nn.Linear(16, 16))

    def forward(self, x):
        return self.head(attend(x, x, x, block_mask=causal)).square().mean()


model = Model()
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(int(sys.argv[1])):
    model(torch.randn(2, 2, 32, 16)).backward()
    optimizer.step()
    optimizer.zero_grad()
print("trained")
