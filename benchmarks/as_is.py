"""What being ranked costs a script's step, and what swapping its written-out attention costs.

    python benchmarks/as_is.py [--pairs 5] [--width 128]

A loop runs under attnbench, and a plain twin of it runs beside it. They make their steps in turn on one core, since a
host's pace drifts by more than is to be measured. Each start gives one median ratio. Of two equal loops, the one
that starts later is up to 1% quicker, so each goes first once in a pair of starts. The row `plain` shows what is left.
"""

import argparse
import socket
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from itertools import takewhile
from pathlib import Path
from subprocess import DEVNULL
from typing import TextIO

from protection import STEADY_MALLOC

from attnbench.results.statistics import mean_interval

FIRST_STEPS, MOST_STEPS = 8, 150
ATTNBENCH = [sys.executable, "-m", "attnbench"]
RANKING = [*ATTNBENCH, "run", "attention=as_is", "device=cpu", "measure={trials: 1, min_steps: 80}", "--"]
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


def start(stack: ExitStack, command: list[str], folder: str, width: int) -> socket.socket:
    """Start the loop under this command, and return the server to which each of its starts connects."""
    server = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    server.settimeout(120)
    Path(folder, "loop.py").write_text(LOOP)
    loop = ["env", *STEADY_MALLOC, sys.executable, "loop.py", str(server.getsockname()[1]), str(width)]
    stack.enter_context(subprocess.Popen([*command, *loop], cwd=folder, stdout=DEVNULL, stderr=DEVNULL))
    return server


def connection(server: socket.socket) -> TextIO:
    return server.accept()[0].makefile("rw")


def step(loop: TextIO) -> list[float]:
    """Give the times of a step, and of the other operators in its forward pass. A loop that was stopped has none."""
    print(file=loop, flush=True)
    return [float(word) for word in loop.readline().split()]


def one_start(command: list[str], width: int, *, twin_first: bool) -> list[tuple[list[float], list[float]]]:
    """Give each step's times, with those of the twin's."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:

        def plain_loop() -> TextIO:
            return stack.enter_context(connection(start(stack, [], folder, width)))

        twin = plain_loop() if twin_first else None
        server = start(stack, command, folder, width)
        if command == RANKING:  # its first start only records the calls
            with connection(server) as recorded:
                while step(recorded):
                    pass
        ours = stack.enter_context(connection(server))
        twin = twin or plain_loop()
        steps = takewhile(all, ((step(ours), step(twin)) for _ in range(MOST_STEPS)))
        return list(steps)[FIRST_STEPS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--width", type=int, default=128)
    args = parser.parse_args()
    for title, command in (("plain", []), ("as_is", RANKING), ("exec sdpa", [*ATTNBENCH, "exec", "sdpa", "--"])):
        starts = [one_start(command, args.width, twin_first=bool(number % 2)) for number in range(2 * args.pairs)]
        for part, name in enumerate(("a step", "the other operators")):
            ratios = [statistics.median(ours[part] / twin[part] for ours, twin in steps) for steps in starts]
            pairs = zip(ratios[::2], ratios[1::2], strict=True)
            ratio, (low, high) = mean_interval([statistics.geometric_mean(pair) for pair in pairs])
            plain_ms = 1000 * statistics.median(twin[part] for steps in starts for _, twin in steps)
            print(f"{title}, {name}: {ratio - 1:+.1%} ({low - 1:+.1%} to {high - 1:+.1%}) of {plain_ms:.1f} ms")


if __name__ == "__main__":
    main()
