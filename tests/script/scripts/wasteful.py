"""A training with the faults that are named, each of which costs much of its time."""

import gc
import os
import sys
import time

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

FAULTS, WORDS = sys.argv[1:], 4000
torch.autograd.set_detect_anomaly("anomaly" in FAULTS)
if "compiled loss" in FAULTS:
    torch._dynamo.config.recompile_limit = 1
    compiled_loss = torch.compile(lambda x, y: functional.cross_entropy(x, y), backend="eager", fullgraph=True)


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 20 if {"restarts", "forks", "plots"} & {*FAULTS} else 10**5

    def __getitem__(self, index):
        time.sleep(0.02 * ("loader" in FAULTS))  # loader
        for _ in range(300 * ("files" in FAULTS)):
            os.path.exists(__file__)  # noqa: PTH110
        return torch.randint(WORDS, (64,))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, 16), nn.Linear(16, WORDS if "labels" in FAULTS else 8)

    def forward(self, ids):
        x = self.words(ids).unflatten(-1, (2, 8)).transpose(1, 2)
        if "heads first" in FAULTS:
            x = functional.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3).permute(1, 2, 0, 3).flatten(2)
        else:
            x = functional.scaled_dot_product_attention(x, x, x).transpose(1, 2).flatten(2)
        counts = torch.zeros(8)
        for _ in range(2000 * ("loop" in FAULTS)):
            counts[0] += 1  # loop
        labels = ids % self.head.out_features
        labels[:, 8:] = -100 if "labels" in FAULTS else 0
        if "compiled loss" in FAULTS:
            return compiled_loss(self.head(x).flatten(0, 1), labels.flatten())
        return functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())  # labels


model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
workers = int(bool({"restarts", "forks", "loader"} & {*FAULTS}))
if "forks" in FAULTS:
    os.register_at_fork(before=lambda: time.sleep(0.3))  # as a large process does
start_slowly = (lambda _: time.sleep(0.3)) if "restarts" in FAULTS else None
rows = 3 if "heads first" in FAULTS else 2
loader = DataLoader(Rows(), batch_size=rows, num_workers=workers, worker_init_fn=start_slowly)
while True:
    for ids in loader:
        model(ids).backward()
        optimizer.step()
        if "collects" in FAULTS:
            gc.collect()  # collects
        if "plots" in FAULTS:
            time.sleep(0.01)  # each step
    if "plots" in FAULTS:
        time.sleep(0.3)  # plots
        model.eval().train()
