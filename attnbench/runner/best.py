"""Chooses the mix that `best` stands for: each kind of call gets the backend that is fastest for it."""

from collections import defaultdict
from pathlib import Path

from attnbench.attention.catalog import BEST, DEFAULT
from attnbench.numbers import significant
from attnbench.results.record import Cell
from attnbench.runner.state import RunState
from attnbench.workers.child import answers
from attnbench.workers.messages import CandidateJob, Failed, Task

_AT_ONCE = 4  # each holds the model


def is_best(run: RunState, cell: Cell) -> bool:
    return cell.config.attention == BEST and BEST not in run.workplace.backends


def choose_mixes(run: RunState, cells: list[Cell], recording: Path | None = None) -> None:
    """Call this once the other cells have been checked, so that no backend is chosen that they found wrong."""
    for cell in cells:
        if not cell.mix:
            run.stage("Timing each kind of call, for best")
            _choose(run, cell, recording)


def _choose(run: RunState, cell: Cell, recording: Path | None) -> None:
    rivals = (other for other in run.results.cells if other.group == cell.group)
    faulty = {other.config.attention_name for other in rivals if other.status in ("wrong", "crashed", "timeout")}
    config = cell.config.smallest.model_copy(update={"devices": 1, "strategy": "ddp"})
    jobs = [
        CandidateJob(Task.TIME_KINDS, run.workplace, f"{cell.id}-{name}", config, name, recording)
        for name in run.workplace.backends
        if name not in faulty
    ]
    times: dict[str, dict[str, float]] = defaultdict(dict)
    for job, answer in answers(jobs, lambda job: run.start(job, cell.id), min(_AT_ONCE, run.capacity)):
        for kind, ms in ({} if isinstance(answer, Failed) else answer).items():
            times[kind] |= {job.candidate: ms} if ms else {}
    if not times or not all(times.values()):
        kinds = ", ".join(kind for kind, found in times.items() if not found)
        run.fail(cell, Failed("unsupported", f"no backend here computes {kinds or 'its calls'} rightly"))
        return
    fastest = {kind: min(found, key=found.__getitem__) for kind, found in times.items()}
    # A call takes the first key whose features it has, so the longest come first. A backend that is handed a mask
    # tensor in place of the pattern in it meets a call of another kind, which the default then takes.
    by_length = sorted(fastest, key=lambda kind: -kind.count("+"))
    cell.mix = {DEFAULT: fastest.get(DEFAULT, "sdpa")} | {kind: fastest[kind] for kind in by_length}
    chosen = (f"{name} for {kind} ({significant(times[kind][name])} ms)" for kind, name in fastest.items())
    cell.add_notes([f"best is {'; '.join(chosen)}."])
    run.save()
