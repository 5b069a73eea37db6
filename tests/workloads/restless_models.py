"""Models whose forward pass does more than go once through each layer."""

import random
from collections import Counter

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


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
        self.register_buffer("shift", torch.from_numpy(np.random.randn(32)).float().expand(1, 24, 32), persistent=False)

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


class RememberingInABuffer(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("memory", torch.zeros(3, 1, 32))

    def loss(self, x):
        assert len(x) == len(self.memory)
        y = self.blocks(x + self.memory)
        self.memory.copy_(y[:, -1:].detach())
        return y.square().mean()


class Annealing(Plain):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def loss(self, x):
        self.seen["steps"] += 1
        return self.seen["steps"] * super().loss(x)


class OwnGenerator(Plain):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def loss(self, x):
        return super().loss(x + 0.01 * torch.randn(x.shape, generator=self.generator))


class Caching(Plain):
    table = None

    def loss(self, x):
        if self.table is None:
            large = torch.eye(256, dtype=x.dtype)
            self.table = (large @ large)[:32, :32]
        return super().loss(x @ self.table)


class SelfTaught(Plain):
    def loss(self, x):
        with torch.no_grad():
            target = self.blocks(self.blocks(self.blocks(x)))
        return (self.blocks(x) - target).square().mean()


class Cropping(Plain):
    def loss(self, x):
        return checkpoint(self.blocks, x[:, : random.choice([8, 16])], use_reentrant=True).square().mean()


class Tallying(LayerDrop):
    """It counts its training passes, where an EMA teacher, BatchNorm and a schedule would."""

    def __init__(self):
        super().__init__(dropout=0.1)
        self.in_a_parameter, self.in_an_attribute = nn.Parameter(torch.zeros(()), requires_grad=False), 0
        self.register_buffer("in_a_buffer", torch.zeros(2))

    def loss(self, x):
        if self.training:
            self.in_a_parameter.data += 1
            self.in_an_attribute += 1
            self.in_a_buffer[0] += 1
            self.in_a_buffer[1] = self.in_an_attribute
        return super().loss(x + np.random.rand())
