"""Ranks scripts. A script takes long to start, so one start records its calls, and each later one is a whole round."""

import random
from contextlib import ExitStack

from attnbench import numbers
from attnbench.errors import InputError
from attnbench.nvml import Gpu, Gpus
from attnbench.processes.messages import Failed, ScriptJob, Task
from attnbench.results.ranking import next_round, partition
from attnbench.results.record import Cell
from attnbench.results.statistics import next_look
from attnbench.runner.best import choose_mixes, is_best
from attnbench.runner.gpu_lock import locked
from attnbench.runner.power import PowerWatch
from attnbench.runner.preparation import prepare_side_by_side
from attnbench.runner.script_wave import Wave, starts_that_fit
from attnbench.runner.starts import Starts
from attnbench.runner.state import RunState
from attnbench.script.messages import NO_OPTIMIZER, Began, Ended, Raised, Recorded, RoundOrders, Timed, Turn
from attnbench.script.start import Start


class _ScriptFailedError(InputError):
    """The script does not train as it is. In a sweep, that costs only the rows of this command."""

    def __init__(self, failure: Failed, last_lines: list[str]) -> None:
        super().__init__(failure.reason, details=last_lines)
        self.failure = failure


def measure_scripts(run: RunState, gpus: Gpus | None) -> None:
    by_command = partition((cell for cell in run.results.cells if cell.config.script), _command_of)
    scripts = {key: _Script(run, number, cells, gpus) for number, (key, cells) in enumerate(by_command.items(), 1)}
    with ExitStack() as held:
        for script in scripts.values():
            held.callback(script.wave.close)
        _prepare(run, [script for script in scripts.values() if script.has_work()], held)
        while not run.out_of_time and (due := _due(run)):
            for key, cells in partition(due, _command_of).items():
                scripts[key].time(cells)
    run.save()


def _command_of(cell: Cell) -> str:
    return cell.config.model_dump_json(include={"script", "vars", "env"})


def _due(run: RunState) -> list[Cell]:
    return [cell for cell in next_round(run.results.cells, run.results.measure.trials) if cell.config.script]


def _prepare(run: RunState, scripts: list["_Script"], held: ExitStack) -> None:
    failures, used = [], {run.results.environment.device.uuid}
    for script in scripts:
        try:
            gpus = set(script.record().gpus)
        except _ScriptFailedError as error:
            failures.append((script, error))
            continue
        held.enter_context(locked(gpus - used, run.progress))
        used |= gpus
        script.check()
    if failures and sum(len(script.cells) for script, _ in failures) == len(run.results.cells):
        raise failures[0][1]
    for script, failed in failures:
        for cell in script.cells:
            if cell.by_default and not cell.trials:
                run.results.cells.remove(cell)
            else:
                script.fail(cell, failed.failure)


class _Script:
    """One command, with the cells that differ only in their backend."""

    def __init__(self, run: RunState, number: int, cells: list[Cell], gpus: Gpus | None) -> None:
        self.run, self.cells, self.gpus = run, cells, gpus
        self.config, self.measure = cells[0].config, run.results.measure
        self.starts = Starts(run, self.config, f"script-{number}")
        self._order = random.sample([cell.id for cell in cells], len(cells))
        self._cards: list[Gpu] = []  # those that it trains on
        self._width = len(cells)  # how many windows one start has room for
        self.wave = Wave()

    def has_work(self) -> bool:
        alive = [cell for cell in self.cells if cell.status in ("ok", "pending")]
        unfinished = any(cell.status == "pending" for cell in self.run.results.cells) or _due(self.run)
        return bool(unfinished) and any(len(cell.trials) < self.measure.trials for cell in alive)

    def fail(self, cell: Cell, failure: Failed) -> None:
        self.run.fail(cell, failure, self.starts.log.name)

    def record(self) -> Recorded:
        self.run.stage("Recording the script's calls")
        raised, ends = None, []
        with self.starts.running(self.starts.new()) as start:
            for event in start.events(self.measure.timeout):
                if isinstance(event, Recorded):
                    self._require_this_machine(event)
                    self._cards = [Gpu(uuid) for uuid in dict.fromkeys(event.gpus)]
                    if self._may_overlap(start):
                        self.wave.most_starts = starts_that_fit(event, start, self._cards)
                    return event
                if isinstance(event, Raised):
                    raised = event
                    break
                if isinstance(event, Ended):
                    ends.append(event)
        if start.start_again:
            return self.record()
        raise _ScriptFailedError(self._why_not_recorded(start, raised, ends), start.last_lines())

    def _may_overlap(self, start: Start) -> bool:
        """Two starts must not write the same file. A sleeping one would also hold memory that another command needs."""
        is_alone = len(self.cells) == len(self.run.results.cells)
        return is_alone and self.starts.keep_apart and not start.made_a_named_file and not self.measure.budget

    def _why_not_recorded(self, start: Start, raised: Raised | None, ends: list[Ended]) -> Failed:
        if start.timed_out:
            waited = f"the script did not get through its first steps in {self.measure.timeout:g} s"
            return Failed("timeout", f"{waited}. If it is only slow, raise measure.timeout")
        if raised:
            hint = ". Its first steps are recorded uncompiled, so try a smaller batch" if raised.status == "oom" else ""
            return Failed(raised.status, f"the script fails as it is: {raised.reason}{hint}")
        if start.failed:
            return Failed(
                "crashed", f"the script fails as it is: it {start.how_it_ended()}. Make it run by itself first"
            )
        if not ends:
            return Failed(
                "crashed",
                "the command ended, and no Python that it started imported torch with attnbench in it. "
                "It must train on this machine, with the Python that attnbench is installed for",
            )
        if steps := max(end.steps for end in ends):
            return Failed("crashed", _too_few(steps))
        if any(end.backward_passes for end in ends):
            return Failed("crashed", f"the script has ended, and {NO_OPTIMIZER}")
        return Failed("crashed", "the script has ended without a backward pass or an optimizer step. Make it train")

    def _require_this_machine(self, recorded: Recorded) -> None:
        environment = self.run.results.environment
        if recorded.torch != environment.versions["torch"]:
            raise InputError(
                f"the script has torch {recorded.torch}, and attnbench has {environment.versions['torch']}. "
                "Run the attnbench of the script's own environment"
            )
        if not recorded.gpus and environment.device.type != "cpu":
            raise InputError("the script's attention runs on CPU, and the run is on a GPU. Add device=cpu before `--`")
        if recorded.gpus and recorded.gpus[0] != environment.device.uuid:
            raise InputError(
                f"the script runs on {recorded.gpus[0]}, which is not the run's device. Name it with device=cuda:N"
            )

    def check(self) -> None:
        run, results = self.run, self.run.results
        unchecked = [cell for cell in self.cells if cell.status == "pending" and not cell.check]
        run.stage("Checking", len(unchecked))
        recording, best = self.starts.cache / "recording", [cell for cell in unchecked if is_best(run, cell)]

        def job(cell: Cell) -> ScriptJob:
            return ScriptJob(Task.PREPARE_SCRIPT, run.workplace, cell.id, cell.sized_config, recording)

        prepare_side_by_side(run, [cell for cell in unchecked if not is_best(run, cell)], job)
        choose_mixes(run, best, recording)
        prepare_side_by_side(run, [cell for cell in best if cell.mix], job)
        unusable = [cell for cell in self.cells if cell.by_default and cell.status in ("missing", "unsupported")]
        if len(unusable) < sum(cell.by_default for cell in self.cells):  # or else their reasons are the answer
            for cell in unusable:
                why = (cell.reason or "").rpartition("cannot run this: ")[2]
                results.left_out[cell.config.attention_name] = "not installed" if cell.status == "missing" else why
                results.cells.remove(cell)
                self.cells.remove(cell)
        run.save()

    def time(self, cells: list[Cell]) -> None:
        """Give each cell one more trial."""
        number = len(cells[0].trials)
        if not self.wave.starts:
            self._start_a_wave(cells, number)
        self.run.stage(f"Timing, round {number + 1}", len(cells))
        waiting, suspect = self._in_order(cells, number), None
        while waiting and not self.run.out_of_time:
            suspect = self._start([suspect] if suspect else waiting[: self._width])
            waiting = [cell for cell in waiting if len(cell.trials) == number and cell.status in ("ok", "pending")]

    def _in_order(self, cells: list[Cell], number: int) -> list[Cell]:
        """A place always gets the same batches, so the order turns from round to round.

        Every other round is reversed, or a script that slows down as it goes would put the same gap between two
        neighbours in each.
        """
        ordered = sorted(cells, key=lambda cell: self._order.index(cell.id))
        first = number // 2 % len(cells)
        return (ordered[first:] + ordered[:first])[:: -1 if number % 2 else 1]

    def _start_a_wave(self, cells: list[Cell], number: int) -> None:
        """Nothing is decided between two looks, so the rounds until the next are known."""
        count = min(self.wave.most_starts, next_look(self.measure.trials, number) - number)
        if count < 2 or len(cells) > self._width:
            return
        self.run.stage(f"Starting rounds {number + 1} to {number + count}")
        ids = [cell.id for cell in cells]
        for place in range(count):
            first = place * len(ids) // count  # so that each start compiles other backends first
            orders = self._orders(self._in_order(cells, number + place), number + place)
            orders.ahead = ids[first:] + ids[:first]
            self.wave.starts.append(self.starts.new(orders))
        if reason := self.wave.wait_at_the_gates(self.measure.timeout):
            self.run.progress.note(f"The script's rounds now start one by one. Of those started together, {reason}.")

    def _orders(self, cells: list[Cell], number: int) -> RoundOrders:
        return RoundOrders(
            turns=[self._turn(cell, number) for cell in cells],
            measure=self.measure,
            plugins=self.run.workplace.plugins,
        )

    def _start(self, cells: list[Cell]) -> Cell | None:
        """Return a cell in whose turn the script failed, perhaps for another's fault or its own. It is tried alone."""
        by_id, began, raised, ends = {cell.id: cell for cell in cells}, [], None, []
        load = self.gpus.foreign_load() if self.gpus else 0
        orders = self._orders(cells, len(cells[0].trials))
        if self.wave.starts and not self.wave.is_next(orders):  # a round went otherwise than planned, and may again
            self.wave.give_up()
        start = self.wave.release() or self.starts.new(orders)
        with self.starts.running(start), PowerWatch(self._cards) as power:
            for event in start.events(self.measure.timeout):
                if isinstance(event, Began):
                    began.append(by_id[event.id])
                elif isinstance(event, Ended):
                    ends.append(event.steps)
                elif isinstance(event, Raised):
                    raised = event
                    break
                elif isinstance(event, Timed):
                    event.trial.noise = f"another job kept the GPU {load}% busy" if load else None
                    power.add_to(event.trial)
                    self._keep(by_id[event.id], event)
                    self.starts.keep_trace(start, event.id)
                    if event.is_last:
                        return None
        if start.start_again:
            self.wave.give_up()
            return None
        is_the_backends = raised and raised.in_attention and raised.status in ("wrong", "unsupported")
        if start.orders and start.orders.ahead is not None and not is_the_backends:
            self.wave.give_up()  # the wave may be to blame, so a start that runs alone will tell
            return None
        if not (raised or start.timed_out or start.failed):
            if len(cells) == 1:
                raise InputError(_too_few(max(ends, default=0)), details=start.last_lines())
            self._width = max(1, min(len(began) // 2, len(cells) - 1))
            return None
        if not began:
            reason = self._why_not_recorded(start, raised, []).reason
            raise InputError(f"when it was started again, {reason}", details=start.last_lines())
        if len(cells) > 1 and not (raised and raised.in_attention) and not start.timed_out:
            return began[-1]
        self.fail(began[-1], self._failure(start, raised))
        return None

    def _failure(self, start: Start, raised: Raised | None) -> Failed:
        if raised:
            return Failed(raised.status, raised.reason)
        if start.timed_out:
            return Failed(
                "timeout", f"no answer within {self.measure.timeout:g} s. If it is only slow, raise measure.timeout"
            )
        said = f", after printing: {lines[-1]}" if (lines := start.last_lines()) else ""
        return Failed("crashed", f"the script {start.how_it_ended()}{said}")

    def _turn(self, cell: Cell, number: int) -> Turn:
        return Turn(id=cell.id, config=cell.sized_config, round=number, profile=not number, trace=self.measure.trace)

    def _keep(self, cell: Cell, timed: Timed) -> None:
        cell.compile = cell.compile or timed.compile
        if cell.compile and timed.compile:  # any start of a wave may have been the cold one
            cell.compile.seconds = max(cell.compile.seconds, timed.compile.seconds)
        trials = [timed.trial, *(trial for each in self.cells for trial in each.trials)]
        if not all(trial.tokens for trial in trials):  # rows can only be compared in one unit
            for trial in trials:
                trial.tokens = trial.slots = None
        self.run.keep(cell, timed.trial, timed.profiled)


def _too_few(steps: int) -> str:
    return (
        f"the script ends after {numbers.counted(steps, 'step')}, which is too few to warm up, time and profile even "
        "one backend. Let it train for longer: attnbench stops it when it is done"
    )
