"""Checks and compiles the cells, side by side."""

import shutil
from pathlib import Path

from attnbench.attention.catalog import BEST
from attnbench.processes.child import Launched
from attnbench.processes.messages import CellJob, Failed, Prepared, Task
from attnbench.results.record import Cell
from attnbench.runner import compile_cache
from attnbench.runner.batch_size import size_cells
from attnbench.runner.best import choose_mixes
from attnbench.runner.side_by_side import answers
from attnbench.runner.state import RunState


def prepare_cells(run: RunState, cells: list[Cell], recording: Path | None = None) -> None:
    """A script's cells are checked on the calls in its `recording`."""
    best = [cell for cell in cells if cell.config.attention == BEST]
    _prepare_cells(run, [cell for cell in cells if cell.config.attention != BEST], recording)
    choose_mixes(run, best, recording)
    _prepare_cells(run, [cell for cell in best if cell.status == "pending"], recording)


def _prepare_cells(run: RunState, cells: list[Cell], recording: Path | None) -> None:
    if not cells:
        return
    if unsized := [cell for cell in cells if cell.config.data.batch_size == "max" and not cell.batch_size]:
        size_cells(run, unsized)
        cells = [cell for cell in cells if cell.status == "pending"]
    run.stage("Checking" if recording else "Checking and compiling", len(cells))
    for cell in cells if run.results.measure.cache and not recording else ():
        entry = compile_cache.entry_of(cell, run.results.environment)
        if (seconds := compile_cache.restore(entry, run.folder.cache / cell.id)) is not None:
            run.restored[cell.id] = seconds
    # Autotuning times kernels, and would keep whichever ran while the neighbours happened to be quiet.
    together = [cell for cell in cells if not cell.config.compile.autotunes]
    together.sort(key=lambda cell: not cell.config.compile.enabled)
    tuned_in_company = _check(run, together, run.capacity, recording)
    _check(run, [cell for cell in cells if cell.config.compile.autotunes], 1, recording)
    if tuned_in_company:
        _tune_again(run, tuned_in_company)


def keep_compiled_code(run: RunState) -> None:
    """For later runs. A script's rows share theirs, which `scripts_code.py` keeps."""
    for cell in run.results.cells if run.results.measure.cache else ():
        if cell.check and cell.status in ("ok", "pending") and not cell.config.script and cell.id not in run.restored:
            entry = compile_cache.entry_of(cell, run.results.environment)
            try:
                compile_cache.store(entry, run.folder.cache / cell.id, cell.compile.seconds if cell.compile else 0)
            except OSError as error:
                run.progress.note(compile_cache.not_kept(entry, error))
                return


def _note_the_cache(run: RunState, cell: Cell, answer: Prepared) -> None:
    if cell.id not in run.restored:
        return
    if answer.compile:
        answer.compile.cached = not answer.generated_code
        cold = run.restored[cell.id]
        answer.compile.seconds = cold if answer.compile.cached else max(cold, answer.compile.seconds)
    if answer.generated_code:  # something that the key cannot see has changed, and the entry is to be replaced
        del run.restored[cell.id]


def _check(run: RunState, cells: list[Cell], width: int, recording: Path | None) -> list[Cell]:
    """Return the cells that chose kernels by timing them while others were running."""
    company: dict[str, int] = {}  # how many ran at once, in each cell's latest try

    def start(cell: Cell, at_once: int) -> Launched:
        if cell.id in company:  # a second try must be as cold as everyone else's first
            shutil.rmtree(run.folder.cache / cell.id, ignore_errors=True)
            run.restored.pop(cell.id, None)
        company[cell.id] = at_once
        task = Task.PREPARE_SCRIPT if recording else Task.PREPARE
        return run.start(CellJob(task, run.workplace, cell.id, cell.sized_config, recording=recording))

    tuned = []
    for cell, answer in answers(cells, width, start):
        if isinstance(answer, Failed):
            run.fail(cell, answer)
            continue
        _note_the_cache(run, cell, answer)
        cell.causes = answer.causes
        cell.check, cell.compile = answer.check, cell.compile or answer.compile  # the first was the cold one
        cell.copies, cell.remarks = answer.copies, answer.remarks
        cell.add_notes(answer.notes)
        cell.batch, cell.footprint, cell.call_to_write = answer.batch, answer.footprint, answer.call_to_write
        cell.rivals, cell.not_swapped, cell.left_out = answer.rivals, answer.not_swapped, answer.left_out
        if answer.tuned and cell.id not in run.restored and company[cell.id] > 1:
            tuned.append(cell)
        run.save()
        run.progress.finished(cell, "no fault found in its attention calls" if recording else "passed the check")
    return tuned


def _tune_again(run: RunState, cells: list[Cell]) -> None:
    def start(cell: Cell, at_once: int) -> Launched:
        return run.start(CellJob(Task.TUNE_AGAIN, run.workplace, cell.id, cell.sized_config))

    run.stage("Tuning, one cell at a time", len(cells))
    for cell, answer in answers(cells, run.capacity, start):
        if isinstance(answer, Failed):
            run.fail(cell, answer)
        else:
            run.progress.finished(cell, "tuned")
