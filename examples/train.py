"""An ordinary training script, which knows nothing of attnbench. It learns to continue its own text.

attnbench run -- python examples/train.py
attnbench exec runs/train -- python examples/train.py
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

on_gpu = torch.cuda.is_available()
parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--batch_size", type=int, default=16 if on_gpu else 4)
parser.add_argument("--block_size", type=int, default=2048 if on_gpu else 256)
parser.add_argument("--width", type=int, default=768 if on_gpu else 64)
parser.add_argument("--layers", type=int, default=6 if on_gpu else 2)
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(args.block_size, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(args.layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, 256)

    def forward(self, ids: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.tokens(ids[:, :-1]) + self.positions.weight))
        return functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())


torch.manual_seed(0)
device = torch.device("cuda" if on_gpu else "cpu")
text = torch.tensor(list(Path(__file__).read_bytes()), device=device)
model = Model(args.width).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
loss_of = torch.compile(model) if args.compile else model

for step in range(args.steps):
    starts = torch.randint(len(text), (args.batch_size, 1), device=device)
    with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
        loss = loss_of(text[(starts + torch.arange(args.block_size + 1, device=device)) % len(text)])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
