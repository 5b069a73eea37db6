"""Trains without a plain optimizer: own_updates.py UPDATE [HABIT ...]. Each step has two backward passes."""

import sys
from itertools import count

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.out(scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)).square().mean()


@torch.no_grad()
def in_place(weights):
    for weight in weights:
        weight -= 0.1 * weight.grad


def through_data(weights):
    for weight in weights:
        weight.data.add_(weight.grad, alpha=-0.1)


def new_data(weights):
    for weight in weights:
        weight.data = weight.data - 0.1 * weight.grad


def last_layer(weights):
    through_data(weights[-1:])


def group_by_group(optimizer):
    groups = optimizer.param_groups
    for group in groups:
        optimizer.param_groups = [group]
        optimizer.step()
    optimizer.param_groups = groups


def train(update, habits=(), steps=None, say=lambda _: None):
    net, metric = Net(), nn.MSELoss()
    weights = list(net.parameters())
    if update == "group_by_group" or "unused_optimizer" in habits:
        optimizer = torch.optim.SGD([{"params": [weight]} for weight in weights], lr=0.1)
    net.out.register_forward_pre_hook(lambda *_: None if torch.compiler.is_compiling() else say("f"))
    loss_of = net
    if "compiled_module" in habits or "compiled_function" in habits:
        loss_of = torch.compile(
            net if "compiled_module" in habits else lambda x: net(x), backend="eager", fullgraph=True
        )
    for step in range(steps) if steps else count():
        for _ in range(1 + step % 3 if "uneven" in habits else 2):
            with torch.autocast("cpu", enabled="autocast" in habits):
                loss = loss_of(torch.randn(4, 32, 16))
            if "autograd_grad" in habits:
                for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
                    weight.grad = gradient if weight.grad is None else weight.grad + gradient
            else:
                loss.backward()
            say("b")
            metric(loss.detach(), loss.detach())
        globals()[update](optimizer if update == "group_by_group" else weights)
        say("u")
        net.zero_grad()


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2:])
