"""Times the cells, one trial at a time.

Starting a trial takes longer than timing it, so as many as fit in memory start together, as a wave. Each then sleeps
at its gate until it has the device to itself.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass

from attnbench import host
from attnbench.nvml import Gpus
from attnbench.processes.child import Child, Team, first_with_news, room_in_memory
from attnbench.processes.messages import AtGate, Built, Failed, Profiled, Task, TrialJob
from attnbench.results.record import Cell, Footprint, Trial
from attnbench.runner.power import PowerWatch
from attnbench.runner.state import RunState, may_be_crowding

_SHARE_OF_FREE_MEMORY = 0.92


class Rounds:
    def __init__(self, run: RunState, gpu: Gpus | None) -> None:
        self.run, self.gpu = run, gpu
        self._repeated: set[tuple[str, int]] = set()

    def time(self, cells: list[Cell], rounds: int = 1) -> None:
        """Give each cell so many more trials, every round in a new order."""
        first = len(cells[0].trials) + 1
        title = f"Timing, round {first}" if rounds == 1 else f"Timing, rounds {first} to {first + rounds - 1}"
        self.run.stage(title, rounds * len(cells))
        waiting = [cell for _ in range(rounds) for cell in random.sample(cells, len(cells))]
        while waiting and not self.run.out_of_time:
            device = self.run.results.environment.device
            # Under MIG and WSL, NVML gives no free memory. The size is then the best guess, and an `oom` is repeated.
            free = (self.gpu.free_bytes() or device.memory_bytes) if self.gpu else host.available_bytes() // 2
            room = _SHARE_OF_FREE_MEMORY * free
            wave = waiting[:1] if device.exclusive else next_wave(waiting, room)
            waiting = [cell for cell in (*self._time_wave(wave, room), *waiting[len(wave) :]) if _is_alive(cell)]

    def _time_wave(self, wave: list[Cell], room: float) -> Iterator[Cell]:
        """Yields a cell for each trial that it is still owed."""
        run, earlier = self.run, Counter[str]()

        def start(cell: Cell) -> Child | Team:
            child = run.start(self._job(cell, len(cell.trials) + earlier[cell.id]))
            stack.callback(child.close)
            earlier[cell.id] += 1
            return child

        with ExitStack() as stack:
            for cell, (child, gate) in zip(wave, start_wave(wave, room, start), strict=True):
                assert isinstance(child.job, TrialJob)
                if not _is_alive(cell) or child.job.round != len(cell.trials):  # an earlier one is to be repeated
                    child.close()
                    yield cell
                    continue
                if isinstance(gate, AtGate):
                    cell.footprint = gate.footprint
                outcome = gate if isinstance(gate, Failed) else self._time_one(child, child.job)
                if isinstance(outcome, Failed) and len(wave) > 1 and may_be_crowding(outcome):
                    cell.footprint = None  # so that it runs alone
                    yield cell
                elif isinstance(outcome, Failed):
                    run.fail(cell, outcome)
                elif outcome[0].noise and (cell.id, len(cell.trials)) not in self._repeated:
                    self._repeated.add((cell.id, len(cell.trials)))
                    run.progress.note(f"Repeating a trial: {outcome[0].noise}")
                    yield cell
                else:
                    run.keep(cell, *outcome)

    def _job(self, cell: Cell, number: int) -> TrialJob:
        run, measure = self.run, self.run.results.measure
        trace = run.folder.path.resolve() / "traces" / f"{cell.id}.json" if measure.trace else None
        return TrialJob(
            Task.TRIAL, run.workplace, cell.id, cell.sized_config, None, measure, number, number == 0, trace
        )

    def _time_one(self, child: Child | Team, job: TrialJob) -> tuple[Trial, Profiled | Failed | None] | Failed:
        gpu = self.gpu
        load = gpu.foreign_load() if gpu else 0
        with PowerWatch(gpu.all[: job.config.devices] if gpu else []) as power:
            child.release()
            trial = child.receive()
        # Without a profile, all that is left is Lightning's copy of the model back to the host.
        profiled = child.receive() if job.profile and not isinstance(trial, Failed) else None
        child.close()
        if isinstance(trial, Failed):
            return trial
        if isinstance(profiled, Failed) and trial.memory is None and job.config.memory_limit:
            return profiled  # on CPU it is the profile that holds a cell to that limit
        # This also rests the card. Without that, its power cap slows some windows down by 5% and spares others.
        if load := load or (gpu.foreign_load() if gpu else 0):
            trial.noise = f"another job kept the GPU {load}% busy"
        power.add_to(trial)
        return trial, profiled


def _is_alive(cell: Cell) -> bool:
    return cell.status in ("ok", "pending")


_TRIALS_FOR_A_CORE = 3  # more would only put off the first result
_ALONE = Footprint(working_bytes=0, waiting_bytes=0)

Started = tuple[Child | Team, AtGate | Failed]


def next_wave(waiting: list[Cell], room: float) -> list[Cell]:
    """The first of as few waves as will do, of even size: a small last one would take as long to start."""
    footprints = []
    for cell in waiting:
        if not cell.footprint or cell.config.devices > 1:  # it runs alone
            break
        footprints.append(cell.footprint)
    if not footprints:
        return waiting[:1]
    waves = math.ceil(len(footprints) / _most_at_once(footprints, room))
    return waiting[: math.ceil(len(footprints) / waves)]


def _most_at_once(footprints: list[Footprint], room: float) -> int:
    """Up to a third of the room is kept for their first steps, so that those overlap too."""
    size, held, extras = 0, 0, []
    for footprint in footprints[: min(_TRIALS_FOR_A_CORE * host.cores(), room_in_memory())]:
        held += footprint.waiting_bytes
        extras.append(footprint.working_bytes - footprint.waiting_bytes)
        if held + max(*extras, min(sum(extras), room / 3)) > room:
            break
        size += 1
    return max(1, size)


@dataclass
class _Starter:
    place: int
    footprint: Footprint
    built: bool = False
    stepping: bool = False

    @property
    def bytes(self) -> int:
        return self.footprint.working_bytes if self.stepping else self.footprint.waiting_bytes


def start_wave(wave: list[Cell], room: float, start: Callable[[Cell], Child | Team]) -> list[Started]:
    """One for each core at a time, the compiled ones first since they take longest."""
    waiting = sorted(range(len(wave)), key=lambda place: not wave[place].config.compile.enabled)
    starting: dict[Child | Team, _Starter] = {}
    started: dict[int, Started] = {}
    width = host.cores()
    while waiting or starting:
        while waiting and len(starting) < width:
            footprint = wave[waiting[0]].footprint or _ALONE
            if not _fits(footprint.waiting_bytes, room, starting.values()):
                break
            place = waiting.pop(0)
            starting[start(wave[place])] = _Starter(place, footprint)
        for child, starter in starting.items():
            extra = starter.footprint.working_bytes - starter.bytes
            if starter.built and not starter.stepping and _fits(extra, room, starting.values()):
                starter.stepping = True
                child.release()
        child = first_with_news(child for child, starter in starting.items() if starter.stepping or not starter.built)
        answer = child.receive()
        if isinstance(answer, Built):
            starting[child].built = True
            continue
        started[starting.pop(child).place] = child, answer
        if isinstance(answer, Failed):
            child.close()
        else:
            room -= answer.footprint.waiting_bytes
    return [started[place] for place in range(len(wave))]


def _fits(more: int, room: float, starters: Iterable[_Starter]) -> bool:
    """Where nothing is stepping, waiting would free nothing: the footprints were too low, and an `oom` will tell."""
    starters = list(starters)
    return sum(each.bytes for each in starters) + more <= room or not any(each.stepping for each in starters)
