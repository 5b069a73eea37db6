"""Chooses the mix that `best` stands for: each kind of call gets the backend that is fastest for it."""

import json
from collections import defaultdict
from pathlib import Path

from attnbench.attention.catalog import DEFAULT, UNFUSED
from attnbench.numbers import significant
from attnbench.processes.child import Launched
from attnbench.processes.messages import CandidateJob, Failed, Task
from attnbench.results.record import Cell
from attnbench.runner.side_by_side import answers
from attnbench.runner.state import RunState

_AT_ONCE = 4  # where it is not known how much memory the model takes

Times = dict[str, dict[str, float]]  # milliseconds, by kind of call and by backend


def choose_mixes(run: RunState, cells: list[Cell], recording: Path | None = None) -> None:
    """Call this once the other cells have been checked, so that no backend is chosen that they found wrong."""
    for cell in cells:
        if not cell.mix:
            run.stage("Timing each kind of call, for best")
            _choose(run, cell, recording)


def _choose(run: RunState, cell: Cell, recording: Path | None) -> None:
    rivals = [other for other in run.results.cells if other.group == cell.group]
    faulty = {other.config.attention_name for other in rivals if other.status in ("wrong", "crashed", "timeout")}
    names = [name for name in run.workplace.backends if name not in faulty]
    # On a GPU an unfused backend hardly ever wins, and takes the memory that the others need.
    rows = {other.config.attention_name for other in rivals}
    last_resort = [name for name in names if name in UNFUSED and name not in rows and run.workplace.device != "cpu"]
    times: Times = defaultdict(dict)
    _time(run, cell, recording, [name for name in names if name not in last_resort], _at_once(run, rivals), times)
    if not times or not all(times.values()):
        _time(run, cell, recording, last_resort, 1, times)
    if not times or not all(times.values()):
        kinds = ", ".join(kind for kind, found in times.items() if not found)
        run.fail(cell, Failed("unsupported", f"no backend here computes {kinds or 'its calls'} rightly"))
        return
    fastest = {kind: min(found, key=found.__getitem__) for kind, found in times.items()}
    # A call takes the first key whose features it has, so the longest come first.
    by_length = sorted(fastest, key=lambda kind: -kind.count("+"))
    cell.mix = {DEFAULT: fastest.get(DEFAULT, "sdpa")} | {kind: fastest[kind] for kind in by_length}
    chosen = (f"{name} for {kind} ({significant(times[kind][name])} ms)" for kind, name in fastest.items())
    cell.add_notes([f"best is {'; '.join(chosen)}."])
    run.save()


def _at_once(run: RunState, rivals: list[Cell]) -> int:
    """Each candidate holds the model, and runs it once without keeping its activations."""
    needed = max((cell.footprint.waiting_bytes for cell in rivals if cell.footprint), default=0)
    memory = run.results.environment.device.memory_bytes
    return min(run.capacity, max(1, memory // needed) if needed and memory else _AT_ONCE)


def _time(run: RunState, cell: Cell, recording: Path | None, names: list[str], width: int, times: Times) -> None:
    config = cell.config.smallest.model_copy(update={"devices": 1, "strategy": "ddp"})
    fastest = run.folder.cache / f"{cell.id}-fastest.json"
    fastest.write_text(json.dumps({kind: min(found.values()) for kind, found in times.items() if found}))
    task = Task.TIME_SCRIPTS_KINDS if recording else Task.TIME_KINDS

    def start(name: str, at_once: int) -> Launched:
        own = f"{cell.id}-{name}"
        job = CandidateJob(task, run.workplace, own, config, name, at_once > 1, fastest, recording=recording)
        return run.start(job, cell.id)

    for name, answer in answers(names, width, start):
        for kind, ms in () if isinstance(answer, Failed) else answer.items():
            times[kind] |= {name: ms} if ms else {}
