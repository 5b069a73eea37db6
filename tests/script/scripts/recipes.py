"""Trainings that are more than a forward and a backward pass. The arguments are a function's name, and the steps."""

import sys
import time

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, x, mask=None):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return x + scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None).transpose(1, 2).flatten(2)


torch.manual_seed(0)
model, other = Block(), Block()
optimizer, second = (torch.optim.SGD(each.parameters(), 1e-2) for each in (model, other))


def distillation(step, x):
    with torch.no_grad():
        target = other(other(other(x)))
    return (model(x) - target).square().mean()


def sampling(step, x):
    with torch.no_grad():
        for _ in range((1, 1, 6, 11)[step % 4]):
            x = model(x).tanh()
            time.sleep(0.002)
    return model(x).square().mean()


def gradient_penalty(step, x):
    with sdpa_kernel(SDPBackend.MATH):
        score = model(x.requires_grad_()).mean()
    return torch.autograd.grad(score, x, create_graph=True)[0].square().sum()


def late_discriminator(step, x):
    if step >= 17:
        other(x).square().mean().backward()
        second.step()
    time.sleep(0.01)
    return model(x).square().mean()


def retired_optimizer(step, x):
    if step < 5:
        second.step()
    return model(x).square().mean()


def overflows(step, x):
    """In its second step, which is the one to be recorded, and then in every sixth."""
    time.sleep(0.01)
    return model(x).square().mean() * (torch.inf if step % 6 == 1 else 1)


def left_padding(step, x):
    real = torch.arange(32) >= torch.tensor([[0], [9]])
    sees = real[:, None, None] & torch.ones(32, 32, dtype=torch.bool).tril()
    return model(x, torch.zeros(sees.shape).masked_fill(~sees, torch.finfo().min))[real].square().mean()


def under_vmap(step, x):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.func.vmap(model)(x[:, None]).square().mean()


def described(step, x):
    """Besides training, it hands the model to all the tools that only look at it."""
    if not step:
        with torch.device("meta"):
            Block()(torch.empty_like(x, device="meta"))
        model(x[:0])
        layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0)
        if hasattr(torch.jit, "script"):  # torch 2.16 has no TorchScript
            torch.testing.assert_close(torch.jit.script(layer)(x), layer(x))
            torch.testing.assert_close(torch.jit.trace(model, x)(x), model(x))
        torch.testing.assert_close(torch.export.export(model, (x,)).module()(x), model(x))
        torch.fx.symbolic_trace(model, {"mask": None})
    return model(x).square().mean()


scaler = torch.amp.GradScaler("cpu", enabled=sys.argv[1] == "overflows")
for step in range(int(sys.argv[2])):
    loss = globals()[sys.argv[1]](step, torch.randn(2, 32, 16))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update(1024.0)
    optimizer.zero_grad()
print(loss.item())
