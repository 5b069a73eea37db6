"""What being ranked costs a script's step, and what swapping its written-out attention costs.

    python benchmarks/as_is.py [--starts 10] [--width 128]

A loop runs under attnbench, and a plain twin of it runs beside it. They make their steps in turn on one core, since a
host's pace drifts by more than is to be measured. Each start gives one median ratio.
"""

import argparse
import socket
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from protection import STEADY_MALLOC

from attnbench.results.statistics import mean_interval

FIRST_STEPS, MOST_STEPS = 8, 150
LOOP = """
import os, socket, sys, time
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1:])
import torch
from torch import nn
port, width = map(int, sys.argv[1:])
others = [0.0]
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))
    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        y = (q @ k.mT / 8).softmax(-1) @ v
        began = time.perf_counter()
        for _ in range(10):
            x = x * 0.99 + 0.01
        x = x + self.mlp(x)
        others[0] += time.perf_counter() - began
        return x + y.transpose(1, 2).flatten(2)
model = nn.Sequential(*(Block() for _ in range(6)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
with socket.create_connection(("127.0.0.1", port)).makefile("rw") as turns:
    while turns.readline():
        others[0], began = 0.0, time.perf_counter()
        model(torch.randn(2, 64, width)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        print(time.perf_counter() - began, others[0], file=turns, flush=True)
"""
Times = tuple[float, float]  # of a step, and of the other operators in its forward pass


def steps_in_turn(server: socket.socket, plain_loop: list[str]) -> Iterator[tuple[Times, Times]]:
    """Give the times of the loop that connects next, with those of its twin."""
    with (
        server.accept()[0].makefile("rw") as ours,
        subprocess.Popen(plain_loop),
        server.accept()[0].makefile("rw") as twin,
    ):
        for _ in range(MOST_STEPS):
            answers = []
            for loop in (ours, twin):
                print(file=loop, flush=True)
                answers.append([float(word) for word in loop.readline().split()])
            if not answers[0]:  # a ranking has measured enough
                return
            yield (answers[0][0], answers[0][1]), (answers[1][0], answers[1][1])


def one_start(command: list[str], starts_to_skip: int, width: int) -> list[tuple[Times, Times]]:
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        (file := Path(folder, "loop.py")).write_text(LOOP)
        loop = ["env", *STEADY_MALLOC, sys.executable, str(file), str(server.getsockname()[1]), str(width)]
        server.settimeout(120)
        attnbench = [sys.executable, "-m", "attnbench", *command, "--", *loop]
        with subprocess.Popen(attnbench, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
            return [list(steps_in_turn(server, loop)) for _ in range(starts_to_skip + 1)][-1][FIRST_STEPS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=10)
    parser.add_argument("--width", type=int, default=128)
    args = parser.parse_args()
    ranking = ["run", "attention=as_is", "device=cpu", "measure={trials: 1, min_steps: 80}"]
    # A ranking's first start only records the calls.
    for title, command, skipped in (("as_is", ranking, 1), ("exec sdpa", ["exec", "sdpa"], 0)):
        starts = [one_start(command, skipped, args.width) for _ in range(args.starts)]
        for part, name in enumerate(("a step", "the other operators")):
            ratio, (low, high) = mean_interval([statistics.median(a[part] / b[part] for a, b in x) for x in starts])
            plain_ms = 1000 * statistics.median(twin[part] for steps in starts for _, twin in steps)
            print(f"{title}, {name}: {ratio - 1:+.1%} ({low - 1:+.1%} to {high - 1:+.1%}) of {plain_ms:.1f} ms")


if __name__ == "__main__":
    main()
