"""Checks and compiles the cells, side by side."""

import shutil

from attnbench.attention.catalog import SELF_TUNING
from attnbench.results.record import Cell
from attnbench.runner.batch_size import size_cells
from attnbench.runner.state import Run, may_be_crowding
from attnbench.workers.child import answers, capacity
from attnbench.workers.messages import Failed, PrepareJob


def prepare_cells(run: Run, cells: list[Cell]) -> None:
    if not cells:
        return
    if unsized := [cell for cell in cells if cell.config.data.batch_size == "max" and not cell.batch_size]:
        size_cells(run, unsized)
        cells = [cell for cell in cells if cell.status == "pending"]
    run.progress.stage("Checking and compiling", len(cells))
    # Autotuning times kernels, and would keep whichever ran while the neighbours happened to be quiet.
    tuning = [cell for cell in cells if _autotunes(cell)]
    waiting = sorted((cell for cell in cells if not _autotunes(cell)), key=lambda cell: not cell.config.compile.enabled)
    width = capacity()
    while waiting:
        width = min(width, len(waiting))
        waiting = _prepare(run, waiting, width)
        width = max(1, width // 4)
    _prepare(run, tuning, 1)
    if len(cells) > 1:
        _tune_again(run, [cell for cell in cells if cell.config.attention in SELF_TUNING and cell.check])


def _tune_again(run: Run, cells: list[Cell]) -> None:
    """Alone, which takes seconds now that the minutes of compiling all candidates are done."""
    for cell in cells:
        for choice in (run.folder.cache / cell.id).rglob("*.autotune.json"):
            choice.unlink()
        cell.check = None
        _prepare(run, [cell], 1)


def _autotunes(cell: Cell) -> bool:
    settings = cell.config.compile
    return settings.mode == "max-autotune" or any("tun" in name and value for name, value in settings.options.items())


def _prepare(run: Run, cells: list[Cell], width: int) -> list[Cell]:
    """Return the cells to try again in less company."""
    by_id, crowded = {cell.id: cell for cell in cells}, []
    for job, answer in answers(
        [PrepareJob(run.workplace, cell.id, cell.sized_config) for cell in cells], run.start, width
    ):
        cell = by_id[job.id]
        if not isinstance(answer, Failed):
            cell.check, cell.compile = answer.check, cell.compile or answer.compile  # the first was the cold one
            cell.copies, cell.remarks = answer.copies, answer.remarks
            cell.add_notes(answer.notes)
            cell.batch, cell.footprint = answer.batch, answer.footprint
            run.save()
            run.progress.finished(cell, "passed the check")
        elif width > 1 and may_be_crowding(answer):
            crowded.append(cell)
            # The next attempt must be as cold as everyone else's.
            shutil.rmtree(run.folder.cache / cell.id, ignore_errors=True)
        else:
            run.fail(cell, answer)
    return crowded
