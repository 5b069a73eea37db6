"""Is the harness's figure what a plain loop gets? Times cells of a finished run again, with no Lightning.

python benchmarks/bare_loop.py RUN_FOLDER [BACKEND ...]
"""

import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from attnbench import use
from attnbench.attention.layout.order import upload
from attnbench.config.schema import CellConfig
from attnbench.data.sources import reference_batches
from attnbench.loop.compile import compiled
from attnbench.models.gpt2 import GPT2
from attnbench.models.layers import plan_for
from attnbench.models.settings import GPT2Settings
from attnbench.results.record import Cell
from attnbench.results.store import load

WARM_UP, WINDOWS = 10, 3


def time_cell(config: CellConfig, steps: int, device_name: str, scratch: Path) -> tuple[float, int]:
    device = torch.device(device_name)
    assert isinstance(config.model, GPT2Settings)
    assert config.data.seq_len
    on_gpu = device.type == "cuda"
    torch.autograd.set_multithreading_enabled(False)
    model = GPT2(config.model, config.data.seq_len).to(device)
    use(model, config.attention)
    forward = compiled(model, config.compile)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.train.lr, fused=True)
    batches = reference_batches(config, 0, scratch, device)
    autocast = torch.autocast(
        device.type, torch.bfloat16, enabled=config.precision == "bf16-mixed", cache_enabled=False
    )
    with autocast:
        plan = plan_for(model, model.problem, batches[0].lengths)

    def rate(steps: int) -> float:
        start = time.perf_counter()
        for step in range(steps):
            tensors = {name: upload(x, device) for name, x in batches[step].tensors.items()}
            with autocast:
                loss = forward(**tensors, plan=plan)
            loss.backward()
            if config.train.clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), config.train.clip)
            optimizer.step()
            optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        return steps / (time.perf_counter() - start)

    rate(WARM_UP)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    speed = median(rate(steps) for _ in range(WINDOWS))
    return speed, torch.cuda.max_memory_allocated() if on_gpu else 0


def in_a_new_process(cell: Cell, device_name: str) -> tuple[float, int]:
    """It/s and peak bytes. The parent has not touched CUDA, so it can fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool, TemporaryDirectory() as scratch:
        return pool.submit(time_cell, cell.config, len(cell.trials[0].step_ms), device_name, Path(scratch)).result()


def cells_of(folder: str, backends: tuple[str, ...]) -> list[tuple[Cell, str]]:
    results = load(folder)
    chosen = [cell for cell in results.cells if cell.metrics and cell.config.attention in (backends or ("sdpa",))]
    return [(cell, results.environment.device.type) for cell in chosen]


def main(folder: str, *backends: str) -> None:
    for cell, device in cells_of(folder, backends):
        assert cell.metrics
        speed, peak = in_a_new_process(cell, device)
        ours, our_peak = cell.metrics.it_per_s, cell.metrics.peak_memory_bytes or 0
        line = f"{cell.config.attention}, {cell.config.compile.mode}: "
        line += f"{ours:.2f} it/s, bare {speed:.2f} ({ours / speed - 1:+.2%})"
        if peak:
            line += f"; {our_peak / 2**30:.3f} GiB, bare {peak / 2**30:.3f} ({our_peak / peak - 1:+.2%})"
        print(line)


if __name__ == "__main__":
    main(*sys.argv[1:])
