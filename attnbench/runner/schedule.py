"""Times the cells of models and of scripts, one window at a time.

Each trial that a cell is owed is a *turn*. The turns of one round that can share a process form a *launch*: one turn
for a model, and all of a command's for a script. As many launches as fit start together (`waves.py`). Then, for each:

1. It has said `AtGate`, and sleeps. The scheduler rests the card, and releases it.
2. It times a window. A script then goes on to its next turn, and says `AtGate` again.
3. It sends `Timed` for each turn, in the first round followed by `Profiled`, and is closed.

A script is slow to start. So where one wave has room for them too, the rounds that a verdict may still need start with
the others, and are closed at their gates if it does not.

A search's starts rest between 2 and 3. Once all have had their windows, they compare their rows with `as_is` side by
side, since a model with dropout compiles once more for that.

A failure that may be another's fault is tried again with less company. Any other turn that got no trial is still owed.
"""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

from attnbench import host
from attnbench.nvml import Gpu
from attnbench.processes.child import Launched
from attnbench.processes.messages import AtGate, Failed, Profiled, Resting, Task, Timed, TrialJob
from attnbench.results.ranking import next_round, partition
from attnbench.results.record import Cell
from attnbench.runner.launcher import Launcher, Needs
from attnbench.runner.power import PowerWatch
from attnbench.runner.side_by_side import with_retries
from attnbench.runner.state import RunState
from attnbench.runner.waves import first_wave, start_wave

_SHARE_OF_FREE_MEMORY = 0.92
# A card at its power cap is fast after a pause. Without one before each window, some would be 5% slower than others.
_REST_SECONDS = 0.2
_FEW_ROWS = range(2, 4)  # of more rows, some are nearly always decided, and the others then need new starts

Outcome = tuple[Timed, Profiled | Failed | None] | Failed


@dataclass(frozen=True)
class _Launch:
    launcher: Launcher
    turns: list[TrialJob]


@dataclass
class _AfterItsWindows:
    launch: _Launch
    child: Launched
    message: Resting | Timed | Failed | None  # its latest
    loads: list[int]  # of other jobs on the GPU, before each window and after the last
    power: PowerWatch


class Scheduler:
    def __init__(self, run: RunState, launchers: dict[str, Launcher], gpus: list[Gpu]) -> None:
        """`launchers` holds each cell's, by the cell's id."""
        self.run, self.launchers, self.gpus = run, launchers, gpus
        self._cells = {cell.id: cell for cell in run.results.cells}
        self._order = random.sample(list(self._cells), len(self._cells))
        self._alone: set[Launcher] = set()  # those that have failed in a wave
        self._repeated: set[tuple[str, int]] = set()
        self._idle_since = 0.0
        self._rounds = range(0)  # those that are being timed

    def add(self, cell: Cell, launcher: Launcher) -> None:
        self._cells[cell.id], self.launchers[cell.id] = cell, launcher
        self._order.insert(random.randint(0, len(self._order)), cell.id)

    def time(self, cells: list[Cell], rounds: int = 1, title: str | None = None, further: int = 0) -> None:
        """Give each cell so many more trials. If all are undecided then, `further` rounds may follow."""
        results, first = self.run.results, len(cells[0].trials)
        due, later = range(first, first + rounds), range(first + rounds, first + rounds + further)
        self._begin(due, cells, title)
        while not self.run.out_of_time and (owed := self._owed(cells, due)):
            turns = self._with_later_rounds(owed, cells, later) or _turns_of(self._first_wave(owed))
            for turn, outcome in with_retries(turns, len(turns), self._attempt):
                self._keep(turn, outcome)
                is_at_a_look = turns[-1].round in later and all(len(cell.trials) == later.start for cell in cells)
                if is_at_a_look and next_round(results.cells, results.measure.trials) == cells:
                    self._begin(later, cells)

    def _begin(self, rounds: range, cells: list[Cell], title: str | None = None) -> None:
        self._rounds = rounds
        which = f"round {rounds.stop}" if len(rounds) == 1 else f"rounds {rounds.start + 1} to {rounds.stop}"
        self.run.stage(title or f"Timing, {which}", len(rounds) * len(cells))

    def _with_later_rounds(self, owed: list[TrialJob], cells: list[Cell], later: range) -> list[TrialJob] | None:
        """Return None unless each round is one launch, and all of them fit into one wave."""
        if not later or len(cells) not in _FEW_ROWS or not all(map(_is_alive, cells)):
            return None
        wave = self._first_wave(turns := owed + self._owed(cells, later))
        are_whole_rounds = all(len(launch.turns) == len(cells) for launch in wave)
        return turns if are_whole_rounds and _turns_of(wave) == turns else None

    def _owed(self, cells: list[Cell], rounds: range) -> list[TrialJob]:
        """List the turns, round by round.

        The n-th window of each start of a script sees the same batches, so the order rotates from round to round. Every
        other round is reversed, or a slow drift would put the same gap between two neighbours in each.
        """
        cells, turns = sorted(cells, key=lambda cell: self._order.index(cell.id)), []
        for number in rounds:
            first = number // 2 % len(cells)
            for cell in (cells[first:] + cells[:first])[:: -1 if number % 2 else 1]:
                if _is_alive(cell) and len(cell.trials) <= number:
                    turns.append(self._turn(cell, number))
        return turns

    def _turn(self, cell: Cell, number: int) -> TrialJob:
        run, measure = self.run, self.run.results.measure
        trace = run.folder.path.resolve() / "traces" / f"{cell.id}.json" if measure.trace else None
        return TrialJob(Task.TRIAL, run.workplace, cell.id, cell.sized_config, None, measure, number, not number, trace)

    def _first_wave(self, turns: Sequence[TrialJob]) -> list[_Launch]:
        launches = []
        for (launcher, _), own in partition(turns, lambda turn: (self.launchers[turn.id], turn.round)).items():
            launches += [_Launch(launcher, together) for together in launcher.split(own)]
        return launches[: first_wave([self._needs(launch.launcher) for launch in launches], self._room())]

    def can_start_two(self, launcher: Launcher) -> bool:
        return first_wave([self._needs(launcher)] * 2, self._room()) > 1

    def _needs(self, launcher: Launcher) -> Needs | None:
        is_alone = launcher in self._alone or self.run.results.environment.device.exclusive
        return None if is_alone else launcher.needs()

    def _room(self) -> float:
        if not self.gpus:
            return _SHARE_OF_FREE_MEMORY * host.available_bytes() / 2
        # Under MIG and WSL, NVML gives no free memory. The size is then the best guess, and an `oom` is repeated.
        return _SHARE_OF_FREE_MEMORY * (self.gpus[0].free_bytes() or self.run.results.environment.device.memory_bytes)

    def _attempt(self, turns: Sequence[TrialJob], width: int) -> Iterator[tuple[TrialJob, Outcome]]:
        waiting = list(turns)
        while waiting:
            wave = self._first_wave(waiting[:width])
            yield from self._time_wave(wave)
            waiting = [turn for turn in waiting if not any(turn in launch.turns for launch in wave)]

    def _time_wave(self, wave: list[_Launch]) -> Iterator[tuple[TrialJob, Outcome]]:
        def start(place: int) -> Launched:
            return stack.enter_context(closing(wave[place].launcher.start(wave[place].turns, place, len(wave))))

        # The compiled ones start first, since they take longest.
        order = sorted(range(len(wave)), key=lambda place: not wave[place].turns[0].config.compile.enabled)
        with ExitStack() as stack:
            started = start_wave([self._needs(launch.launcher) for launch in wave], order, self._room(), start)
            self._idle_since = time.monotonic()
            resting = []
            for launch, (child, gate) in zip(wave, started, strict=True):
                # A cell may have failed or got its verdict since the wave began, or have an earlier turn to repeat.
                if not all(map(self._is_next, launch.turns)):
                    child.close()
                elif isinstance((timed := self._give_windows(launch, child, gate)).message, Resting):
                    timed.loads.append(self._foreign_load())
                    resting.append(timed)
                else:
                    yield from self._outcomes(timed, in_company=len(wave) > 1)
            for timed in resting:
                timed.child.release()
            for timed in resting:
                timed.message = timed.child.receive()
                if isinstance(timed.message, Failed):  # or one that hangs would disturb the others' profiles
                    timed.child.close()
            for timed in resting:
                yield from self._outcomes(timed, in_company=True)

    def _is_next(self, turn: TrialJob) -> bool:
        cell = self._cells[turn.id]
        return _is_alive(cell) and len(cell.trials) == turn.round and turn.round in self._rounds

    def _give_windows(self, launch: _Launch, child: Launched, message: Any) -> _AfterItsWindows:
        loads: list[int] = []
        with PowerWatch(launch.launcher.gpus) as power:
            while isinstance(message, AtGate):
                self._cells[launch.turns[len(loads)].id].footprint = message.footprint
                loads.append(self._rest())
                child.release()
                message = child.receive()
                self._idle_since = time.monotonic()
        return _AfterItsWindows(launch, child, message, loads, power)

    def _outcomes(self, timed: _AfterItsWindows, *, in_company: bool) -> Iterator[tuple[TrialJob, Outcome]]:
        launch, child, loads = timed.launch, timed.child, timed.loads
        windows: list[tuple[Timed, Profiled | Failed | None]] = []
        message: Any = timed.message
        if isinstance(message, Resting):
            child.release()
            message = child.receive()
        while isinstance(message, Timed):
            windows.append((message, child.receive() if launch.turns[len(windows)].profile else None))
            message = child.receive() if len(windows) < len(launch.turns) else None
            self._idle_since = time.monotonic()
        child.close()
        loads.append(self._foreign_load() if windows else 0)
        for place, (turn, window) in enumerate(zip(launch.turns, windows, strict=False)):
            trial, profiled = window[0].trial, window[1]
            if load := loads[place] or loads[place + 1]:
                trial.noise = f"another job kept the GPU {load}% busy"
            timed.power.add_to(trial, with_watts=window[0].began_alike)
            if isinstance(profiled, Failed) and trial.memory is None and turn.config.memory_limit:
                message = profiled  # on CPU it is the profile that holds a cell to that limit
            else:
                yield turn, window
        if message and (blamed := launch.launcher.blame(launch.turns, child, message)):
            if blamed[1].ruined_weights:  # it is told even if the row then passes by itself
                self._cells[blamed[0].id].ruined_weights = blamed[1].cause
            if in_company and blamed[1].may_be_anothers_fault:
                self._alone.add(launch.launcher)
            yield blamed

    def _rest(self) -> int:
        """Let the card rest, and return the percentage of it that other jobs use."""
        load = self._foreign_load()
        if self.gpus:
            time.sleep(max(0.0, self._idle_since + _REST_SECONDS - time.monotonic()))
        return load

    def _foreign_load(self) -> int:
        return max((gpu.foreign_load() for gpu in self.gpus), default=0)

    def _keep(self, turn: TrialJob, outcome: Outcome) -> None:
        cell = self._cells[turn.id]
        if isinstance(outcome, Failed):
            self.run.fail(cell, outcome)
        elif (noise := outcome[0].trial.noise) and (turn.id, turn.round) not in self._repeated:
            self._repeated.add((turn.id, turn.round))
            self.run.progress.note(f"Repeating a trial: {noise}")
        else:
            self.run.keep(cell, *outcome)


def _turns_of(wave: list[_Launch]) -> list[TrialJob]:
    return [turn for launch in wave for turn in launch.turns]


def _is_alive(cell: Cell) -> bool:
    return cell.status in ("ok", "pending")
