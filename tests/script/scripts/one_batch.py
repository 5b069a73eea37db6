"""Trains on one batch without changing a weight, so only the dropout of its attention makes the outputs vary."""

import sys

import torch
from torch import nn

DEVICE, TOKENS = sys.argv[1], 128


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.drop = nn.Linear(128, 3 * 128), nn.Dropout(0.1)
        self.register_buffer("seen", torch.ones(TOKENS, TOKENS).tril())

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4)
        return self.drop((q @ k.mT / 8).masked_fill(self.seen == 0, -torch.inf).softmax(-1)) @ v


torch.manual_seed(0)
model, batch, outputs = Attention().to(DEVICE), torch.randn(2, TOKENS, 128).to(DEVICE), []
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for _ in range(410):
    optimizer.zero_grad()
    (output := model(batch)).sum().backward()
    optimizer.step()
    outputs.append(output.detach()[..., TOKENS // 2 :, :])  # the first queries have too few keys for a steady figure
variance, mean = torch.var_mean(torch.stack(outputs[10:]), dim=0)
print(variance.mean().item(), mean.square().mean().item())
