"""Finds the largest batch that fits, for the cells that ask for it. Each try has the device to itself."""

import shutil
from collections.abc import Callable
from contextlib import closing

from attnbench.processes.messages import CellJob, Failed, Task
from attnbench.results.record import Cell
from attnbench.runner.state import RunState

_MAX_GROWTH = 8


class _NoSizeError(Exception):
    """Ends a search, with the failure as its argument."""


def size_cells(run: RunState, cells: list[Cell]) -> None:
    run.stage("Finding the largest batches", len(cells))
    for cell in cells:
        try:
            cell.batch_size = _largest_batch(run, cell)
        except _NoSizeError as error:
            run.fail(cell, *error.args)
        else:
            run.save()
            run.progress.finished(cell, f"{cell.batch_size} rows")
        shutil.rmtree(run.folder.cache / f"{cell.id}-sizing", ignore_errors=True)


def _largest_batch(run: RunState, cell: Cell) -> int:
    def peak(rows: int) -> int | None:
        # Under another id, so that the cell's own compile cache stays cold.
        job = CellJob(Task.SIZE, run.workplace, f"{cell.id}-sizing", cell.sized_config.with_rows(rows))
        with closing(run.start(job, cell.id)) as child:
            answer = child.receive()
        if not isinstance(answer, Failed):
            return int(answer)
        if answer.status != "oom" or rows == 1:
            raise _NoSizeError(answer)
        return None

    return largest(peak, cell.config.memory_limit or run.results.environment.device.memory_bytes)


def largest(peak: Callable[[int], int | None], capacity: int) -> int:
    """`peak` is None for a size that does not fit. It aims along the line through the last two that did."""
    fits: list[tuple[int, int]] = []
    low, high, size, step = 0, None, 1, 1
    while high is None or high - low > 1:
        if (used := peak(size)) is None:
            high = size
        else:
            low = size
            fits.append((size, used))
        if high is not None:
            size, step = max((low + high) // 2, high - step), 4 * step
            continue
        (before, used_before), (_, used_now) = ([(0, 0), *fits])[-2:]
        slope = (used_now - used_before) / (low - before)
        room = int((capacity - used_now) / slope) if slope > 0 else _MAX_GROWTH * low
        size = low + max(1, min(room, (_MAX_GROWTH - 1) * low))
    return low
