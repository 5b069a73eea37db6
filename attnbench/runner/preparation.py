"""Checks and compiles the cells, side by side."""

import shutil
from collections.abc import Callable

from attnbench.processes.child import answers
from attnbench.processes.messages import CellJob, Failed, Prepared, Task
from attnbench.results.record import Cell
from attnbench.runner import compile_cache
from attnbench.runner.batch_size import size_cells
from attnbench.runner.best import choose_mixes, is_best
from attnbench.runner.state import RunState, may_be_crowding

# Inductor's options that make it time kernels, beyond what it does by default.
_TUNING_OPTIONS = frozenset(
    {"max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning"}
    | {"benchmark_fusion", "benchmark_combo_kernel", "combo_kernels_autotune", "triton.multi_kernel"}
)


def prepare_cells(run: RunState, cells: list[Cell]) -> None:
    best = [cell for cell in cells if is_best(run, cell)]
    _prepare_cells(run, [cell for cell in cells if not is_best(run, cell)])
    choose_mixes(run, best)
    _prepare_cells(run, [cell for cell in best if cell.status == "pending"])


def _prepare_cells(run: RunState, cells: list[Cell]) -> None:
    if not cells:
        return
    if unsized := [cell for cell in cells if cell.config.data.batch_size == "max" and not cell.batch_size]:
        size_cells(run, unsized)
        cells = [cell for cell in cells if cell.status == "pending"]
    run.stage("Checking and compiling", len(cells))
    for cell in cells if run.results.measure.cache else ():
        entry = compile_cache.entry_of(cell, run.results.environment)
        if (seconds := compile_cache.restore(entry, run.folder.cache / cell.id)) is not None:
            run.restored[cell.id] = seconds
    # Autotuning times kernels, and would keep whichever ran while the neighbours happened to be quiet.
    tuning = [cell for cell in cells if _autotunes(cell)]
    waiting = sorted((cell for cell in cells if not _autotunes(cell)), key=lambda cell: not cell.config.compile.enabled)

    def job(cell: Cell) -> CellJob:
        return CellJob(Task.PREPARE, run.workplace, cell.id, cell.sized_config)

    tuned_in_company = prepare_side_by_side(run, waiting, job)
    _prepare(run, tuning, job, 1)
    if tuned_in_company:
        _tune_again(run, tuned_in_company)


def keep_compiled_code(run: RunState) -> None:
    """For later runs. A script's is not kept, since what it compiles can depend on anything."""
    for cell in run.results.cells if run.results.measure.cache else ():
        if cell.check and cell.status in ("ok", "pending") and not cell.config.script and cell.id not in run.restored:
            entry = compile_cache.entry_of(cell, run.results.environment)
            try:
                compile_cache.store(entry, run.folder.cache / cell.id, cell.compile.seconds if cell.compile else 0)
            except OSError as error:
                run.progress.note(
                    f"Compiled code is not kept, since {entry.parent} cannot be written: {error.strerror}."
                )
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


def prepare_side_by_side(run: RunState, waiting: list[Cell], job: Callable[[Cell], CellJob]) -> list[Cell]:
    """Return the cells that chose kernels by timing them while others were running."""
    width, tuned_in_company = run.capacity, []
    while waiting:
        width = min(width, len(waiting))
        waiting, tuned = _prepare(run, waiting, job, width)
        if width > 1:
            tuned_in_company += tuned
        width = max(1, width // 4)
    return tuned_in_company


def _tune_again(run: RunState, cells: list[Cell]) -> None:
    run.stage("Tuning, one cell at a time", len(cells))
    width = run.capacity
    while cells:
        by_id, width = {cell.id: cell for cell in cells}, min(width, len(cells))
        jobs = [CellJob(Task.TUNE_AGAIN, run.workplace, cell.id, cell.sized_config) for cell in cells]
        cells = []
        for job, answer in answers(jobs, run.start, width):
            if not isinstance(answer, Failed):
                run.progress.finished(by_id[job.id], "tuned")
            elif width > 1 and may_be_crowding(answer):
                cells.append(by_id[job.id])
            else:
                run.fail(by_id[job.id], answer)
        width = 1


def _autotunes(cell: Cell) -> bool:
    settings = cell.config.compile
    return settings.mode == "max-autotune" or any(settings.options.get(name) for name in _TUNING_OPTIONS)


def _prepare(
    run: RunState, cells: list[Cell], job_for: Callable[[Cell], CellJob], width: int
) -> tuple[list[Cell], list[Cell]]:
    """Return the cells to try again in less company, and those that chose kernels by timing them."""
    by_id, crowded, tuned = {cell.id: cell for cell in cells}, [], []
    for job, answer in answers(map(job_for, cells), run.start, width):
        cell = by_id[job.id]
        if not isinstance(answer, Failed):
            _note_the_cache(run, cell, answer)
            cell.causes = answer.causes
            cell.check, cell.compile = answer.check, cell.compile or answer.compile  # the first was the cold one
            cell.copies, cell.remarks = answer.copies, answer.remarks
            cell.add_notes(answer.notes)
            cell.batch, cell.footprint, cell.call_to_write = answer.batch, answer.footprint, answer.call_to_write
            cell.rivals, cell.not_swapped, cell.left_out = answer.rivals, answer.not_swapped, answer.left_out
            if answer.tuned and cell.id not in run.restored:
                tuned.append(cell)
            run.save()
            run.progress.finished(cell, "passed the check")
        elif width > 1 and may_be_crowding(answer):
            crowded.append(cell)
            # The next attempt must be as cold as everyone else's.
            shutil.rmtree(run.folder.cache / cell.id, ignore_errors=True)
            run.restored.pop(cell.id, None)
        else:
            run.fail(cell, answer)
    return crowded, tuned
