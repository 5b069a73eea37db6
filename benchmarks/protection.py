"""What the protection of files costs a step whose loader opens many small files.

    python benchmarks/protection.py [--files 256] [--workers 0] [--pairs 12]

It starts the same loop with and without protection, in turns, and compares the median steps of each pair.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from attnbench.config.schema import CellConfig, MeasureSettings
from attnbench.processes.messages import ScriptOrders, Task, TrialJob, Workplace
from attnbench.protection.rules import Rules
from attnbench.results.statistics import mean_interval
from attnbench.script.launch import Start

# It does nothing but load, and append to its log, so all of a step is exposed to the protection.
LOOP = """
import os, statistics, sys, time, torch
files, workers = map(int, sys.argv[1:])
class Files(torch.utils.data.Dataset):
    names = sorted(os.listdir("data"))
    def __len__(self): return 400 * files
    def __getitem__(self, index):
        with open(f"data/{self.names[index % len(self.names)]}", "rb") as file:
            return torch.frombuffer(bytearray(file.read()), dtype=torch.uint8)
times = [time.perf_counter()]
with open("log.txt", "w") as log:
    for batch in torch.utils.data.DataLoader(Files(), batch_size=files, num_workers=workers):
        print(batch.float().mean().item(), file=log, flush=True)
        times.append(time.perf_counter())
print(statistics.median(b - a for a, b in zip(times, times[1:])))
"""


def median_step(folder: Path, mechanism: str | None, arguments: list[str]) -> float:
    # Without our variable attnbench stays out of the loop, which leaves the protection alone to be measured.
    command = ["env", "-u", "ATTNBENCH_ORDERS", sys.executable, "-c", LOOP, *arguments]
    config = CellConfig(script={"command": command, "directory": str(folder)})
    turn = TrialJob(Task.TRIAL, Workplace("cpu"), "loop", config, None, MeasureSettings(), 0, False, None)
    cache, log = folder / "run/cache", folder / "run.log"
    with Start(ScriptOrders(config, [turn]), cache / "start", log, mechanism and Rules(mechanism, cache), 600) as start:
        start.receive()
    (folder / "log.txt").unlink(missing_ok=True)
    return float(start.last_lines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("files", 256), ("workers", 0), ("pairs", 12)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (data := Path(name, "data")).mkdir()
        for number in range(20_000):
            (data / str(number)).write_bytes(number.to_bytes(4) * 256)
        steps: dict[str | None, list[float]] = {None: [], "view": [], "guard": []}
        for pair in range(args.pairs):
            for mechanism in list(steps)[:: -1 if pair % 2 else 1]:
                steps[mechanism].append(median_step(Path(name), mechanism, [str(args.files), str(args.workers)]))
    print(f"unprotected: {1000 * statistics.median(steps[None]):.3f} ms a step")
    for mechanism in ("view", "guard"):
        ratio, (low, high) = mean_interval([a / b for a, b in zip(steps[mechanism], steps[None], strict=True)])
        print(f"{mechanism}: {ratio - 1:+.1%} ({low - 1:+.1%} to {high - 1:+.1%})")


if __name__ == "__main__":
    main()
