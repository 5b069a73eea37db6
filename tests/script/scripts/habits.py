"""A script whose steps and tokens are easy to miscount. A step trains on 2 × 32 tokens, and later on 2 × 64."""

import sys
import time

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 48))

    def forward(self, x):
        q, k, v = self.layers(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return x + scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def step_at_once(weight):
    optimizers[weight].step()
    optimizers[weight].zero_grad()


blocks, frozen = nn.ModuleList([Block(), Block(), Block()]), Block().requires_grad_(False)
optimizers = {weight: torch.optim.SGD([weight], 1e-4) for weight in blocks.parameters()}
for weight in optimizers:
    weight.register_post_accumulate_grad_hook(step_at_once)
print("the script has started", flush=True)

if "--compile" in sys.argv:
    compiled = torch.compile(nn.Sequential(*blocks), backend="aot_eager", dynamic=False)
    for step in range(100_000):
        compiled(torch.randn(2, 32 if step < 8 else 64, 16)).mean().backward()

for step in range(100_000):
    frozen.train().eval()
    x = torch.randn(2, 32 if step < 40 else 64, 16, requires_grad=True) + frozen(torch.randn(2, 7, 16)).mean()
    for block in blocks:
        x = checkpoint(block, x, use_reentrant=True)[:, ::2]
    x.mean().backward()
    time.sleep(0.004)
    if step % 10 == 0:
        with torch.no_grad():
            blocks[0](x)
        time.sleep(0.5)
