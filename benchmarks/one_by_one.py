"""How long a run's cells take the usual way: each timed once, unchecked, in a new Python process with a cold cache.

python benchmarks/one_by_one.py RUN_FOLDER
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from attnbench.results.store import load

WARM_UP = 5


def time_cell(folder: str, number: str, scratch: str) -> None:
    import torch

    from attnbench.timing.timer import Clock
    from attnbench.workloads.set_up import make_workload

    results = load(folder)
    cell, device = results.cells[int(number)], torch.device(results.environment.device.type, 0)
    workload, count = make_workload(cell.sized_config, device, Path(scratch) / "data"), len(cell.trials[0].step_ms)
    workload.use(workload.backend)

    def steps() -> Iterator[None]:
        yield from [None] * WARM_UP
        start = Clock(device).settled()
        yield from [None] * count
        rate = count / (Clock(device).settled() - start)
        print(f"{cell.config.attention}, {cell.config.compile.mode}: {rate:.1f} it/s", end="", flush=True)

    workload.open_batches(0)()
    workload.run(steps())


def main(folder: str) -> None:
    start = time.perf_counter()
    with TemporaryDirectory() as scratch:
        for number, cell in enumerate(load(folder).cells):
            if cell.status == "ok":
                caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), f"{scratch}/{cell.id}")
                command = [sys.executable, __file__, folder, str(number), scratch]
                subprocess.run(command, env=os.environ | caches, check=True)
                print(f", done after {time.perf_counter() - start:.0f} s", flush=True)


if __name__ == "__main__":
    (main if len(sys.argv) == 2 else time_cell)(*sys.argv[1:])
