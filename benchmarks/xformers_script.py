"""A GPT-2 whose SDPA call was replaced by xformers' with no other change, as in the question of the xformers case.

attnbench run vars.transpose=0,1 -- python benchmarks/xformers_script.py --transpose={transpose}
"""

import argparse

import torch
from torch import Tensor, nn
from xformers.ops import LowerTriangularMask, memory_efficient_attention

parser = argparse.ArgumentParser()
parser.add_argument("--transpose", type=int, default=0, help="1 gives xformers the layout that it expects")
args = parser.parse_args()
on_gpu = torch.cuda.is_available()
device = "cuda" if on_gpu else "cpu"
ROWS, TOKENS, HEADS, LAYERS, VOCABULARY = (16, 1024, 12, 12, 50304) if on_gpu else (2, 160, 2, 1, 256)
WIDTH = 64 * HEADS


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, HEADS, 64)).permute(2, 0, 3, 1, 4)  # each [batch, heads, tokens, 64]
        if args.transpose:
            y = memory_efficient_attention(*qkv.transpose(2, 3), attn_bias=LowerTriangularMask())
        else:
            y = memory_efficient_attention(*qkv, attn_bias=LowerTriangularMask()).transpose(1, 2)
        return self.out(y.flatten(2))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH))
for _ in range(LAYERS):
    model.append(Residual(nn.LayerNorm(WIDTH), Attention()))
    model.append(Residual(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)))
model.extend([nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)]).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=on_gpu)
scaler = torch.amp.GradScaler(device, enabled=on_gpu)

for _ in range(100_000):
    ids = torch.randint(VOCABULARY, (ROWS, TOKENS + 1), device=device)
    with torch.autocast(device, torch.float16, enabled=on_gpu):
        loss = nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
