"""Are an operator run's times those of triton.testing.do_bench?

python benchmarks/do_bench.py RUN_FOLDER
"""

import sys
from functools import partial
from pathlib import Path

import torch

from attnbench.results.store import load
from attnbench.workloads.set_up import make_workload


def main(folder: str) -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    from triton.testing import do_bench

    torch.autograd.set_multithreading_enabled(False)  # as in a trial
    for cell in load(folder).cells:
        if not cell.metrics or cell.metrics.step_ms < 1:
            continue
        workload = make_workload(cell.sized_config, torch.device("cuda", 0), Path(folder) / "cache")
        workload.use(workload.backend)
        batches = workload.batches(0)
        step = partial(workload.step, batches[0])
        theirs, ours = do_bench(step, warmup=100, rep=300, return_mode="median"), cell.metrics.step_ms
        label = f"{cell.config.attention}, {cell.config.data.seq_len} tokens"
        print(f"{label}: {ours:.3f} ms, do_bench {theirs:.3f} ({ours / theirs - 1:+.1%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
