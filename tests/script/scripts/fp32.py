"""A script that leaves all to gain: its attention is written out, and it trains uncompiled in fp32."""

import argparse
import copy
import functools
import math
import os
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

parser = argparse.ArgumentParser()
parser.add_argument("--fault", choices=["branch", "state", "frozen", "cancel", "offset", "own_generator"])
for flag in ("by_hand", "own_loss", "tell", "cuda", "breaks"):
    parser.add_argument(f"--{flag}", action="store_true")
for flag, default in (("steps", 100_000), ("tokens", 32), ("layers", 1), ("folds", 1)):
    parser.add_argument(f"--{flag}", type=int, default=default)
parser.add_argument("--short", type=int, nargs="+", help="the tokens of the last rank's every eighth step, in turn")
parser.add_argument("--last_rows", type=int, default=4, help="of every eighth step")
parser.add_argument("--dropout", type=float, default=0.0)
parser.add_argument("--checkpoint", type=Path, help="resume from it, and save to it")
args = parser.parse_args()
DEVICE, WIDTH = ("cuda", 128) if args.cuda else ("cpu", 32)
IS_LAST = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1
WORDS, GAINS, generator = 50, [1.0], torch.Generator()


@torch.compiler.assume_constant_result
def gain():
    return GAINS[0]


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out, self.drop = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH), nn.Dropout(args.dropout)
        size = args.tokens + bool(args.short)  # a slice that is the whole would get a graph of its own
        self.register_buffer("seen", torch.ones(size, size).tril())

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).unbind(2)
        scores = torch.einsum("bqhc,bkhc->bhqk", q, k) / math.sqrt(q.shape[-1])
        weights = self.drop(scores.masked_fill(self.seen[: x.shape[1], : x.shape[1]] == 0, -math.inf).softmax(-1))
        return self.out(torch.einsum("bhqk,bkhc->bqhc", weights, v).flatten(2))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        y = self.up(x)
        if args.fault == "branch" and torch.compiler.is_compiling():
            y = 1.02 * y
        if args.fault == "state" and not torch.compiler.is_compiling():
            self.mean.lerp_(x.detach().mean((0, 1)), 0.1)
        if args.fault == "frozen":
            y = gain() * y
        if args.fault == "cancel":
            y = (y + 500) - 500
        if args.fault == "own_generator":
            y = y + torch.randn(y.shape, generator=generator)
        return self.down(functional.gelu(y))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.mlp = Attention(), Mlp()

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.Sequential(*(Block() for _ in range(args.layers)))

    def forward(self, ids):
        y = self.head(self.blocks(self.words(ids)))
        if args.breaks:
            torch._dynamo.graph_break()
        if args.tell:
            return y, torch.tensor([torch.compiler.is_compiling(), y.dtype == torch.bfloat16])
        return (y + 500 if args.fault == "offset" else y), None


class OwnLoss(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient * context.saved_tensors[0] / context.saved_tensors[0].numel()


def batch(step):
    tokens = args.short[step // 8 % len(args.short)] if args.short and step % 8 == 7 and IS_LAST else args.tokens
    rows = args.last_rows if step % 8 == 7 else 4
    ids = torch.randint(WORDS, (rows, tokens), generator=torch.Generator().manual_seed(step)).to(DEVICE)
    return ids, (3 * ids + 1) % WORDS


def train():
    model = trained = Model().to(DEVICE)
    optimizer, first = None if args.by_hand else torch.optim.AdamW(model.parameters(), lr=1e-4), 0
    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint, weights_only=False)
        model.load_state_dict(saved["weights"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"]
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        trained = nn.parallel.DistributedDataParallel(model)
    for step in range(first, first + args.steps):
        GAINS[0] = 1 + step % 7 / 10 + step / 1000
        ids, targets = batch(step)
        logits, how = trained(ids)
        loss = functools.partial(functional.cross_entropy, target=targets.flatten())
        loss = OwnLoss.apply(logits) if args.own_loss else loss(logits.flatten(0, 1))
        loss.backward()
        if optimizer:
            optimizer.step()
        else:
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-0.01)
        model.zero_grad()
        if args.steps < 100:
            print(f"loss {loss.item():.6f}", *([logits.dtype, *how.tolist()] if args.tell else []))
    if args.tell:
        with torch.no_grad():
            print("evaluated", *model.eval()(ids[:, :5])[1].tolist())
    if args.checkpoint:
        copies = {"model": model, "average": copy.deepcopy(model)}
        states = {"weights": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        torch.save(states | copies, args.checkpoint)


torch.manual_seed(0)
for _ in range(args.folds):
    train()
