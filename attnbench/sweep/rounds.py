"""Times the cells, one at a time.

Starting a trial takes longer than timing it, so as many as fit in memory start together, those of later rounds too.
Each then sleeps at a gate until the device is its alone.
"""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

import psutil

from attnbench.measure.gpu import Gpus
from attnbench.measure.jobs import AtGate, Failed, Profiled, TrialJob
from attnbench.results.record import Cell, Trial
from attnbench.sweep.pool import capacity, room_in_memory
from attnbench.sweep.processes import Child, first_with_news
from attnbench.sweep.state import Run, may_be_crowding
from attnbench.sweep.team import Team

_SHARE_OF_FREE_MEMORY = 0.85
_TRIALS_FOR_A_CORE = 3  # in one wave; more would only put off the first result

Started = tuple[Child | Team, AtGate | Failed]


class Rounds:
    def __init__(self, run: Run, gpu: Gpus | None) -> None:
        self.run, self.gpu = run, gpu
        self._repeated: set[tuple[str, int]] = set()

    def time(self, cells: list[Cell], rounds: int = 1) -> None:
        """So many more trials for each, every round in a new order."""
        first = len(cells[0].trials) + 1
        title = f"Timing, round {first}" if rounds == 1 else f"Timing, rounds {first} to {first + rounds - 1}"
        self.run.progress.stage(title, rounds * len(cells))
        waiting = [cell for _ in range(rounds) for cell in random.sample(cells, len(cells))]
        while waiting and not self.run.out_of_time:
            wave, lanes = self._next_wave(waiting)
            waiting = [cell for cell in (*self._time_wave(wave, lanes), *waiting[len(wave) :]) if _is_alive(cell)]

    def _next_wave(self, waiting: list[Cell]) -> tuple[list[Cell], int]:
        """As many cells as can wait in memory while one of them works, and how many could work at once."""
        free = (self.gpu.free_bytes() or 0) if self.gpu else psutil.virtual_memory().available // 2
        room, extra, size, lanes = _SHARE_OF_FREE_MEMORY * free, 1, 0, 1
        for cell in waiting[: min(_TRIALS_FOR_A_CORE * capacity(), room_in_memory())]:
            if not (footprint := cell.footprint) or cell.config.devices > 1:
                break
            room -= footprint.waiting_bytes
            extra = max(extra, footprint.working_bytes - footprint.waiting_bytes)
            if room < extra:
                break
            size, lanes = size + 1, int(room // extra)
        return waiting[: max(1, size)], lanes

    def _time_wave(self, wave: list[Cell], lanes: int) -> Iterator[Cell]:
        """Yields a cell for each trial that it is still owed."""
        run = self.run
        with ExitStack() as stack:
            for cell, (child, gate) in zip(wave, self._started(wave, lanes, stack), strict=True):
                assert isinstance(child.job, TrialJob)
                if not _is_alive(cell) or child.job.round != len(cell.trials):  # an earlier one is to be repeated
                    child.close()
                    yield cell
                    continue
                if isinstance(gate, AtGate):
                    cell.footprint = gate.footprint
                outcome = gate if isinstance(gate, Failed) else self._time_one(child, child.job.profile)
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
                    self._keep(cell, *outcome)

    def _started(self, wave: list[Cell], lanes: int, stack: ExitStack) -> list[Started]:
        """One for each core at a time, the compiled ones first since they take longest."""
        waiting = sorted(enumerate(wave), key=lambda entry: not entry[1].config.compile.enabled)
        earlier: Counter[str] = Counter()
        starting: dict[Child | Team, int] = {}
        started: dict[int, Started] = {}
        width = capacity()
        while waiting or starting:
            while waiting and len(starting) < width:
                place, cell = waiting.pop(0)
                child = self.run.start(self._job(cell, len(cell.trials) + earlier[cell.id], len(waiting) % lanes))
                stack.callback(child.close)
                starting[child] = place
                earlier[cell.id] += 1
            child = first_with_news(starting)
            gate = child.receive()
            started[starting.pop(child)] = child, gate
            if isinstance(gate, Failed):
                child.close()
        return [started[place] for place in range(len(wave))]

    def _job(self, cell: Cell, number: int, lane: int) -> TrialJob:
        run, measure = self.run, self.run.results.measure
        trace = run.folder.path.resolve() / "traces" / f"{cell.id}.json" if measure.trace else None
        return TrialJob(run.workplace, cell.id, cell.sized_config, None, measure, number, number == 0, trace, lane)

    def _time_one(self, child: Child | Team, profile: bool) -> tuple[Trial, Profiled | Failed | None] | Failed:
        gpu, heat = self.gpu, []
        load = gpu.foreign_load() if gpu else 0
        child.release()
        trial = child.receive(lambda: heat.append(gpu is not None and gpu.too_hot()))
        # Without a profile, all that is left is Lightning's copy of the model back to the host.
        profiled = child.receive() if profile and not isinstance(trial, Failed) else None
        child.close()
        if isinstance(trial, Failed):
            return trial
        if isinstance(profiled, Failed) and trial.memory is None:
            return profiled  # on CPU it is the profile that measures the memory
        if load := load or (gpu.foreign_load() if gpu else 0):
            trial.noise = f"another job kept the GPU {load}% busy"
        elif any(heat):
            trial.noise = "the GPU slowed down because of its temperature"
        return trial, profiled

    def _keep(self, cell: Cell, trial: Trial, profiled: Profiled | Failed | None) -> None:
        if isinstance(profiled, Failed):
            cell.notes.append(f"{cell.config.attention} has no profile: {profiled.reason}")
        elif profiled:
            cell.kernels, cell.kernel_family, cell.profile = profiled.kernels, profiled.family, profiled.profile
            if cell.compile and cell.config.compile.cuda_graphs and cell.profile.launches:
                cell.compile.cuda_graphs = profiled.cuda_graphs
            trial.memory = trial.memory or profiled.memory
        cell.trials.append(trial)
        cell.status, cell.reason = "ok", None
        self.run.save()
        self.run.progress.finished(cell, f"{trial.it_per_s:.4g} it/s")


def _is_alive(cell: Cell) -> bool:
    return cell.status in ("ok", "pending")
