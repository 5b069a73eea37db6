"""A script that evaluates every few steps with other attention calls than it trains with."""

import argparse
import contextlib
import copy
import math

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
for flag in (
    "written_out",
    "compile",
    "autocast",
    "with_gradients",
    "last_query",
    "mask",
    "fp32_later",
    "reentrant",
    "teacher",
    "twice",
    "copy",
    "saliency",
):
    parser.add_argument(f"--{flag}", action="store_true")
parser.add_argument("--steps", type=int, default=100_000)
args = parser.parse_args()
MASK = torch.arange(256).view(16, 16) % 3 > 0


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(32, 96), nn.Linear(32, 1)

    def forward(self, x, queries=16):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        q = q[:, :, -queries:]
        if args.written_out:
            y = (q @ k.mT / math.sqrt(16)).softmax(-1) @ v
        else:
            y = functional.scaled_dot_product_attention(q, k, v, MASK if args.mask and not self.training else None)
        return self.out(y.transpose(1, 2).flatten(2)).float().square().mean()


def telling(graph, _):
    kind = "backend" if "positive" in graph.code else "own"
    return lambda *inputs: print("graph", kind) or graph(*inputs)


torch.manual_seed(0)
model, teacher, x = Model(), Model().requires_grad_(False), torch.randn(4, 16, 32, requires_grad=args.reentrant)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)  # so an evaluation's result does not depend on the training
if args.compile:
    model.compile(backend=telling, fullgraph=True)
for step in range(args.steps):
    with torch.autocast("cpu", enabled=args.autocast and not (args.fp32_later and step > 5)):
        loss = checkpoint(model.train(), x, use_reentrant=True) if args.reentrant else model.train()(x)
        loss = loss + model.eval()(x) if args.twice else loss
    loss.backward()
    optimizer.step()
    if step % 4 == 0:
        with contextlib.nullcontext() if args.with_gradients else torch.no_grad():
            evaluated = teacher if args.teacher else copy.deepcopy(model) if args.copy else model
            result = evaluated.eval()(x, 1 if args.last_query else 16)
        if args.saliency and step:
            result.backward()
        if args.steps < 100:
            print(f"loss {result.item():.9f}")
