"""Models whose forward pass does more than go once through each layer."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 32)

    def forward(self, x, bias=None):
        q, k, v = self.qkv(F.layer_norm(x, [32])).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, bias, is_causal=bias is None)
        return x + self.out(y.transpose(1, 2).flatten(2))


class Plain(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.drop = nn.Embedding(256, 32), nn.Dropout(dropout)
        self.blocks = nn.Sequential(*(Block() for _ in range(4)))
        self.register_buffer("shift", torch.from_numpy(np.random.randn(32)).float().expand(1, 24, 32))

    def forward(self, input_ids, labels):
        return self.loss(self.drop(self.embed(input_ids)) + self.shift)

    def loss(self, x):
        return self.blocks(x).square().mean()


class Penalty(Plain):
    def loss(self, x):
        (gradient,) = torch.autograd.grad(self.blocks(x).sum(), x, create_graph=True)
        return gradient.square().mean()


class Forces(Plain):
    """Positions reach the energy through attention's bias alone."""

    def loss(self, x):
        positions = x[..., 0].detach().requires_grad_()
        bias = -(positions[:, None, :, None] - positions[:, None, None, :]).square()
        (forces,) = torch.autograd.grad(self.blocks[0](x, bias).sum(), positions, create_graph=True)
        return forces.square().mean()


class Adversarial(Plain):
    def loss(self, x):
        (gradient,) = torch.autograd.grad(super().loss(x), x)
        return super().loss(x + 0.1 * gradient / gradient.norm())


class Mapped(Plain):
    def loss(self, x):
        return torch.vmap(self.blocks)(x[:, None]).square().mean()


class LayerDrop(Plain):
    def loss(self, x):
        for block in self.blocks[1:]:
            x = block(x) if random.random() < 0.5 else x
        return self.blocks[0](x).square().mean()


class Recycling(Plain):
    """Every other pass starts from an estimate of its own."""

    passes = 0

    def loss(self, x):
        self.passes += 1
        with torch.no_grad():
            estimate = 0 if self.passes % 2 else self.blocks(x)
        return super().loss(x + estimate)


class Remembering(Plain):
    def __init__(self):
        super().__init__()
        self.memories = []

    def loss(self, x):
        y = self.blocks(torch.cat([*self.memories, x], dim=1))
        self.memories[:] = [y[:, -8:].detach()]
        return y.square().mean()
