"""A small GPT as tutorials write it: in fp32, uncompiled, with its attention written out.

attnbench run -- python examples/char_gpt.py
attnbench exec runs/char_gpt -- python examples/char_gpt.py
"""

import argparse
import math
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

on_gpu = torch.cuda.is_available()
parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--batch_size", type=int, default=8 if on_gpu else 2)
parser.add_argument("--block_size", type=int, default=1024 if on_gpu else 512)
parser.add_argument("--width", type=int, default=512 if on_gpu else 64)
parser.add_argument("--heads", type=int, default=8 if on_gpu else 4)
parser.add_argument("--layers", type=int, default=4 if on_gpu else 2)
args = parser.parse_args()


class Attention(nn.Module):
    future: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("future", torch.ones(args.block_size, args.block_size, dtype=torch.bool).triu(1))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, args.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        weights = scores.masked_fill(self.future, -math.inf).softmax(-1)
        y = weights @ v
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(width), Attention(width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm(x))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(256, width), nn.Embedding(args.block_size, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(args.layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.characters(ids) + self.positions.weight))


torch.manual_seed(0)
device = torch.device("cuda" if on_gpu else "cpu")
text = torch.tensor(list(Path(__file__).read_bytes()), device=device)  # it learns to continue its own source
model = GPT(args.width).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for step in range(args.steps):
    starts = torch.randint(len(text), (args.batch_size, 1), device=device)
    ids = text[(starts + torch.arange(args.block_size + 1, device=device)) % len(text)]
    loss = functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
