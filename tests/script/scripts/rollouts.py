"""Samples in every fourth step, without eval mode. Sleeps set its time: 10 ms a step, and 120 ms for sampling."""

import copy
import sys
import time

import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def attend(self, x):
        if "written_out" in sys.argv:
            return (x @ x.mT / 3).softmax(-1) @ x
        return functional.scaled_dot_product_attention(x, x, x)

    def forward(self, x):
        with torch.set_grad_enabled(torch.is_grad_enabled() and "teacher" not in sys.argv):
            target = self.attend(2 * x)
        return (self.attend(self.layer(x)) - target).square().mean()


model, x = Model(), torch.randn(1, 2, 16, 8)
sampler = copy.deepcopy(model) if "copy" in sys.argv else model
optimizer = torch.optim.SGD(model.parameters(), 1e-4)
if "compile" in sys.argv:
    model.compile(backend="aot_eager")
for step in range(100_000):
    if step % 4 == 0:
        with torch.no_grad():
            sampler(x)
        time.sleep(0.12)
    model(x).backward()
    time.sleep(0.01)
    optimizer.step()
