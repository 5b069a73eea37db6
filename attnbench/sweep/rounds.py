"""Times the cells, one at a time. The others of a wave sleep at their gates."""

import random
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack

import psutil

from attnbench.measure.gpu import Gpus
from attnbench.measure.jobs import AtGate, Failed, Profiled, TrialJob
from attnbench.results.record import Cell, Trial
from attnbench.sweep.processes import Child
from attnbench.sweep.state import Run, may_be_crowding
from attnbench.sweep.team import Team
from attnbench.sweep.waves import next_wave, start_wave

_SHARE_OF_FREE_MEMORY = 0.92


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
            free = (self.gpu.free_bytes() or 0) if self.gpu else psutil.virtual_memory().available // 2
            room = _SHARE_OF_FREE_MEMORY * free
            wave = next_wave(waiting, room)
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

    def _job(self, cell: Cell, number: int) -> TrialJob:
        run, measure = self.run, self.run.results.measure
        trace = run.folder.path.resolve() / "traces" / f"{cell.id}.json" if measure.trace else None
        return TrialJob(run.workplace, cell.id, cell.sized_config, None, measure, number, number == 0, trace)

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
