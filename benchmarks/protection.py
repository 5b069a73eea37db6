"""What the protection of files costs a step whose loader opens many small files.

    python benchmarks/protection.py [--files 256] [--workers 0] [--starts 12] [--width 128]

The same loop runs unprotected, in the private view and under the guard. The three stay alive and take short turns on
the same cores, since a host's pace drifts by more than is to be measured. Each start gives one ratio of median steps.
"""

import argparse
import socket
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from attnbench.config.schema import CellConfig, MeasureSettings
from attnbench.processes.messages import ScriptOrders, Task, TrialJob, Workplace
from attnbench.protection.rules import Rules
from attnbench.results.statistics import mean_interval
from attnbench.script.launch import Start

MECHANISMS = (None, "view", "guard")
TURNS = 20
# Whether glibc hands freed memory back in every step is chance, and moves a whole start by 10%.
STEADY_MALLOC = [f"MALLOC_MMAP_THRESHOLD_={1 << 25}", f"MALLOC_TRIM_THRESHOLD_={1 << 30}"]
# With a width of 0 it trains nothing, so that all of a step is exposed to the protection.
LOOP = """
import os, socket, statistics, sys, time
data, (port, files, workers, width) = sys.argv[1], map(int, sys.argv[2:])
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-1 - workers :])
import torch
class Files(torch.utils.data.Dataset):
    names = sorted(os.listdir(data))
    def __len__(self): return 10**6 * files
    def __getitem__(self, index):
        with open(f"{data}/{self.names[index % len(self.names)]}", "rb") as file:
            return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8)
model = torch.nn.Sequential(torch.nn.Linear(1024, width), torch.nn.ReLU(), torch.nn.Linear(width, 1024))
optimizer = torch.optim.AdamW(model.parameters())
def step(batch):
    if not width:
        return batch.float().mean().item()
    (loss := (model(batch / 255) - batch / 255).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
batches = iter(torch.utils.data.DataLoader(Files(), batch_size=files, num_workers=workers))
with open("log.txt", "w") as log, socket.create_connection(("127.0.0.1", port)).makefile("rw") as turns:
    while turns.readline():
        for _ in range(2 * workers + 1):  # these were loaded while the other loops had their turns
            next(batches)
        began, steps = time.perf_counter(), 4 * max(1, workers)
        for _ in range(steps):
            print(step(next(batches)), file=log, flush=True)
        seconds = (time.perf_counter() - began) / steps
        time.sleep(3 * workers * seconds)  # the workers fill their queues
        print(seconds, file=turns, flush=True)
"""


def start_loop(stack: ExitStack, folder: Path, mechanism: str | None, arguments: list[str]) -> TextIO:
    """Return the connection on which it takes its turns."""
    (own := Path(tempfile.mkdtemp(dir=folder)) / "script").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as server:
        loop = [sys.executable, "-c", LOOP, str(folder / "data"), str(server.getsockname()[1]), *arguments]
        # Without our variable attnbench stays out of the loop, which leaves the protection alone to be measured.
        command = ["env", "-u", "ATTNBENCH_ORDERS", *STEADY_MALLOC, *loop]
        config = CellConfig(script={"command": command, "directory": str(own)})
        turn = TrialJob(Task.TRIAL, Workplace("cpu"), "loop", config, None, MeasureSettings(), 0, False, None)
        cache, log = own.with_name("cache"), own.with_name("log")
        rules = Rules(mechanism, cache) if mechanism else None
        stack.enter_context(Start(ScriptOrders(config, [turn]), cache / "start", log, rules, 600))
        server.settimeout(60)
        return stack.enter_context(server.accept()[0].makefile("rw"))


def step_seconds(folder: Path, arguments: list[str], first: int) -> list[dict[str | None, float]]:
    """Start the three loops, and give each one's step in every turn.

    Of two equal loops, the one that starts later is up to 1% quicker. So they start in turn from the `first`.
    """
    with ExitStack() as stack:
        rotated = MECHANISMS[first:] + MECHANISMS[:first]
        loops = {mechanism: start_loop(stack, folder, mechanism, arguments) for mechanism in rotated}

        def turn(mechanism: str | None) -> float:
            print(file=loops[mechanism], flush=True)
            return float(loops[mechanism].readline())

        orders = (MECHANISMS[:: -1 if number % 2 else 1] for number in range(TURNS))
        return [{mechanism: turn(mechanism) for mechanism in order} for order in orders]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("files", 256), ("workers", 0), ("starts", 12), ("width", 128)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (data := Path(name, "data")).mkdir()
        for number in range(20_000):
            (data / str(number)).write_bytes(number.to_bytes(4) * 256)
        arguments = [str(args.files), str(args.workers), str(args.width)]
        starts = [step_seconds(Path(name), arguments, number % len(MECHANISMS)) for number in range(args.starts)]
    print(f"unprotected: {1000 * statistics.median(turn[None] for turns in starts for turn in turns):.3f} ms a step")
    for mechanism in MECHANISMS[1:]:
        ratios = [statistics.median(turn[mechanism] / turn[None] for turn in turns) for turns in starts]
        ratio, (low, high) = mean_interval(ratios)
        print(f"{mechanism}: {ratio - 1:+.1%} ({low - 1:+.1%} to {high - 1:+.1%})")


if __name__ == "__main__":
    main()
