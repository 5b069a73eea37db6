"""A plain loop, which logs its loss to the Comet server that COMET_URL_OVERRIDE names."""

import argparse

import comet_ml
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100_000)
flags = parser.parse_args()

experiment = comet_ml.Experiment(project_name="tiny")
experiment.log_parameters(vars(flags))
qkv = nn.Linear(32, 96)
optimizer = torch.optim.AdamW(qkv.parameters())
for step in range(1, flags.steps + 1):
    q, k, v = qkv(torch.randn(4, 24, 32)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    loss = scaled_dot_product_attention(q, k, v, is_causal=True).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    experiment.log_metric("loss", loss.item(), step=step)
experiment.end()
print(f"trained {step} steps")
