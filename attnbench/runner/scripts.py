"""The launcher of scripts. One start of a script records its calls, and each later one is a whole round."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, cached_property
from itertools import count
from pathlib import Path

from attnbench import numbers
from attnbench.attention.catalog import AS_IS
from attnbench.changes import Changes
from attnbench.config import roles
from attnbench.config.expand import MAX_CELLS
from attnbench.config.schema import MeasureSettings
from attnbench.errors import InputError
from attnbench.nvml import Gpu
from attnbench.processes.child import Launched
from attnbench.processes.messages import NO_OPTIMIZER, AttentionAlone, Failed, Recorded, ScriptOrders, TrialJob
from attnbench.protection.probe import best_mechanism
from attnbench.protection.rules import Rules, caches_for
from attnbench.report.advice import first_answer_note, repeated_work_note
from attnbench.results.ranking import is_finished, partition
from attnbench.results.record import NOT_INSTALLED, Cell, FirstAnswer, Footprint
from attnbench.results.statistics import next_look
from attnbench.runner.first_answer import that_cannot_win, time_attention_alone
from attnbench.runner.gpu_lock import locked
from attnbench.runner.launcher import Launcher, Needs
from attnbench.runner.preparation import prepare_cells
from attnbench.runner.scripts_code import ScriptsCompiledCode
from attnbench.runner.search_rows import backends_in_bf16
from attnbench.runner.state import RunState
from attnbench.script.launch import Start
from attnbench.script.names import INDUCTOR
from attnbench.script.own_starts import FEWEST_STEPS, SameSteps

_CORES_OF_A_START = 3  # with its loader's and its compiler's workers
_SLOW_STEP_MS, _FEWEST_SLOW_STEPS = 1000, 3
_STEPS_OF_A_TURN = 30  # to start, warm up, time and profile one row
_WINDOWS_IN_A_TURN = 2  # with its warm-up and its profile
_SECONDS_FOR_RARE_SHAPES = 3
_best_mechanism = cache(best_mechanism)


def prepare_scripts(run: RunState, locks: ExitStack, config_folder: Path) -> list["ScriptLauncher"]:
    """Record each command's calls, and check its cells on them."""
    results = run.results
    if is_finished(results):
        return []
    by_start = partition((cell for cell in results.cells if cell.config.script), _start_of)
    scripts = [ScriptLauncher(run, f"script-{number}", cells) for number, cells in enumerate(by_start.values(), 1)]
    failures, used = [], {results.environment.device.uuid}
    for script in (script for script in scripts if script.has_work()):
        if failure := script.record():
            failures.append((script, *failure))
            continue
        locks.enter_context(locked(more := {gpu.uuid for gpu in script.gpus} - used, run.progress))
        used |= more
        script.check(backends_in_bf16(script.cells, script.recorded, config_folder))
    # In a sweep, a command that does not train costs only its own rows.
    if failures and sum(len(script.cells) for script, *_ in failures) == len(results.cells):
        raise InputError(failures[0][1].reason, details=failures[0][2])
    for script, failed, _ in failures:
        for cell in script.cells:
            if cell.by_default and not cell.trials:
                results.cells.remove(cell)
            else:
                cell.search_is_due = False
                run.fail(cell, failed)
    return scripts


def _start_of(cell: Cell) -> str:
    """Equal for the cells that can take turns in one start of a script."""
    own_start = [change.name for change in Changes(cell.config).of_the_start]
    return json.dumps([roles.settings_of_the_start(cell.config), roles.settings_of_changes(cell.config, own_start)])


class ScriptLauncher(Launcher):
    def __init__(self, run: RunState, name: str, cells: list[Cell]) -> None:
        self.run, self.cells, self.config = run, cells, cells[0].config
        assert self.config.script
        self.script, self.most_turns = self.config.script, MAX_CELLS
        self.cache, self.log = run.folder.cache / name, run.folder.logs / f"{name}.log"
        self.recording = self.cache / "recording"
        self.times_alone: dict[str, AttentionAlone] = {}  # of the recorded calls, by the cells' ids
        self.in_bf16: list[Cell] = []  # they have such times, and are no rows
        self._tried_alone: list[Cell] = []
        self._needs: Needs | None = None
        self._is_short = self._some_row_compiles = self._was_held_up = False
        self._numbers: Iterator[int] = count(1)

    def needs(self) -> Needs | None:
        alive = [cell for cell in self.cells if cell.status in ("ok", "pending") and not cell.given_up]
        # In a wave all rows compile first, and one's CUDA graphs then hide the memory of all that share its start.
        has_graphs = any(cell.config.compile.cuda_graphs for cell in alive)
        lacks_a_figure = not all(any(trial.memory for trial in cell.trials) for cell in alive)
        hides_memory = has_graphs and lacks_a_figure and not self._is_searching
        return None if hides_memory or any(cell.config.compile.autotunes for cell in alive) else self._needs

    @property
    def _is_searching(self) -> bool:
        return any(cell.search_is_due for cell in self.cells)

    @property
    def _may_compile(self) -> bool:
        return self._is_searching or any(cell.config.compile.enabled for cell in self.cells)

    def split(self, turns: list[TrialJob]) -> list[list[TrialJob]]:
        """During a search, a row that adds a change has a start of its own, so that several can compile at once.

        One that only adds an optimizer runs its leader's graphs, and joins that start.
        """
        added = (cell for cell in self.cells if self._is_searching and cell.builds_on)
        starts = {cell.id: cell.builds_on if cell.config.train.fused_optimizer else cell.id for cell in added}
        groups, split = partition(turns, lambda turn: starts.get(turn.id)), super().split
        return [together for group in groups.values() for together in split(group)]

    @cached_property
    def rules(self) -> Rules | None:
        """How the user's files are protected. A start can show that this must change."""
        if not self.script.protect:
            return None
        mechanism, why_no_view = _best_mechanism()
        if why_no_view:
            self.run.progress.note(
                f"This machine gives the script no private view of its files ({why_no_view}). "
                "It is stopped before it changes an old one, and its new ones are removed."
            )
        caches = caches_for(os.environ | self.config.env, Path(self.script.directory))
        return Rules(mechanism, self.cache, tuple(map(Path, self.script.may_write)), caches)

    def has_work(self) -> bool:
        trials = self.run.results.measure.trials
        alive = [cell for cell in self.cells if cell.status in ("ok", "pending")]
        return self._is_searching or any(len(cell.trials) < trials for cell in alive)

    def record(self) -> tuple[Failed, list[str]] | None:
        """Start the script as it is. If it does not train, return why, and its last lines."""
        self.run.stage("Recording the script's calls")
        SameSteps.forget(self.cache)  # a resumed run finds out again
        began = time.monotonic()
        with self._start("recording", ScriptOrders(self.config, some_row_compiles=self._may_compile)) as start:
            answer = start.receive()
            host_bytes, self._seconds_to_start = start.host_bytes(), time.monotonic() - began
            if self._may_compile and isinstance(answer, Recorded) and not answer.shapes_change:
                start.wait_for_changing_sizes(_SECONDS_FOR_RARE_SHAPES)
        if start.start_again:
            return self.record()
        if isinstance(answer, Failed):
            return self._why_it_does_not_train(start, answer), start.last_lines()
        self._require_this_machine(answer)
        if start.changing_sizes:
            habits = answer.habits.model_copy(update={"changing_sizes": sorted(start.changing_sizes)})
            answer = replace(answer, habits=habits, shapes_change=True)
        self.recorded, self._was_held_up = answer, start.was_held_up
        self.gpus = [Gpu(uuid) for uuid in dict.fromkeys(answer.gpus)]
        # Process groups would meet on one port. Autotuning needs a quiet card, and CUDA graphs hide a row's memory.
        is_alone = answer.distributed or answer.tuned_compile or any(gpu.is_exclusive() for gpu in self.gpus)
        shares_files = not self.rules or self.rules.may_write or start.made_a_named_file
        if not is_alone and not shares_files:
            footprint = Footprint(working_bytes=answer.gpu_bytes, waiting_bytes=answer.gpu_bytes)
            self._needs = Needs(footprint, 2 * host_bytes, _CORES_OF_A_START)
        return None

    def check(self, in_bf16: list[Cell]) -> None:
        run, recording, self.in_bf16 = self.run, self.recording, in_bf16
        self._fit_the_rows_to_the_script()
        self._compiled_code.restore(self.cells)
        self._some_row_compiles = self._may_compile and not self.recorded.habits.why_no_model
        unchecked = [cell for cell in self.cells if cell.status == "pending" and not cell.check and not cell.builds_on]
        alone = time_attention_alone(run, unchecked, in_bf16, recording, self.recorded)
        self._tried_alone, self.times_alone = unchecked, alone
        cannot_win = self._check_what_can_win(unchecked, alone)
        for cell in (cell for cell in unchecked if cell.id in cannot_win):
            self._leave_out(cell, cannot_win[cell.id])
        unusable = [cell for cell in unchecked if cell.by_default and cell.status in ("missing", "unsupported")]
        # If no backend can take the script's calls, their reasons are the answer.
        if cannot_win or len(unusable) < sum(cell.by_default for cell in self.cells):
            for cell in unusable:
                name, cause = cell.config.attention_name, run.failures[cell.id].cause
                run.results.cannot_apply += [name] if cell.status == "unsupported" else []
                run.results.to_install |= {name: cause} if cell.status == "missing" else {}
                self._leave_out(cell, NOT_INSTALLED if cell.status == "missing" else cause)
        run.save()

    def _check_what_can_win(self, cells: list[Cell], alone: dict[str, AttentionAlone]) -> dict[str, str]:
        """Return why the others cannot, by their ids."""
        cannot_win = that_cannot_win(cells, alone, self.recorded)
        own_ms = next((alone[x.id].ms for x in cells if x.id in alone and roles.is_unchanged(x.config)), None)
        self._give_a_first_answer(None if self.recorded.calls_change else own_ms, rows_left_out=len(cannot_win))
        while due := [x for x in cells if x.id not in cannot_win and x.status == "pending" and not x.check]:
            prepare_cells(self.run, due, self.recording)
            cannot_win = that_cannot_win(cells, alone, self.recorded)
        return cannot_win

    def bring_back(self) -> list[Cell]:
        """Give rows to the backends that were left out for one that has failed since, and return them."""
        cannot_win = that_cannot_win(self._tried_alone, self.times_alone, self.recorded)
        left_out, back = self.run.results.left_out, []
        for cell in self._tried_alone:
            if cell.status != "pending" or (name := cell.config.attention_name) not in left_out:
                continue
            if cell.id in cannot_win:
                left_out[name] = cannot_win[cell.id]
            else:
                del left_out[name]
                self.add(cell)
                back.append(cell)
        return back

    def _fit_the_rows_to_the_script(self) -> None:
        """What it does already gives no row, and what it cannot get costs one."""
        results, seen = self.run.results, set[str]()
        baselines = {cell.baseline for cell in results.cells}
        for cell in list(self.cells):
            changes = self._describe(cell)
            is_repeated = (key := json.dumps(changes.settings, sort_keys=True)) in seen
            seen.add(key)
            why_not = changes.refusal or (cell.config.attention != AS_IS and self.recorded.why_no_call)
            if cell.status != "pending":
                continue
            if is_repeated and cell.id not in baselines:
                results.done_already[cell.id] = ", ".join(change.setting() for change in changes.done_already)
                self.remove(cell)
            elif why_not and cell.by_default:
                self.remove(cell)
            elif why_not:
                self.run.fail(cell, Failed("unsupported", why_not))
        if why := self.recorded.why_no_call:
            self.cells[0].add_notes([f"No backend was tried, since {why}."])
        if results.shard and self._is_searching:
            self.cells[0].search_is_due = False
            self.cells[0].add_notes(["A shard ranks the backends alone, since a search needs all their times."])

    def _describe(self, cell: Cell) -> Changes:
        changes = Changes(cell.config, self.recorded.habits)
        cell.habits, cell.lowers_precision = self.recorded.habits, changes.lowers_precision
        cell.written_out = self.recorded.written_out
        return changes

    def add(self, cell: Cell) -> None:
        self._describe(cell)
        self.cells.append(cell)
        self.run.results.cells.append(cell)

    def check_rows(self, cells: list[Cell]) -> None:
        prepare_cells(self.run, [cell for cell in cells if cell.status == "pending" and not cell.check], self.recording)

    def take_over_the_check(self, cell: Cell, like: Cell) -> None:
        """`like` has the same backend and calls, and compiles them alike, so its check holds here too."""
        assert like.check
        if cell.check:  # in a resumed run
            return
        cell.check = like.check.model_copy(update={"against_as_is": None})
        for name in ("causes", "copies", "remarks", "batch", "call_to_write", "rivals", "not_swapped"):
            setattr(cell, name, getattr(like, name))

    @property
    def _compiled_code(self) -> ScriptsCompiledCode:
        seen_as = self.rules.ours_as_seen if self.rules else self.cache
        return ScriptsCompiledCode(self.run, self.cells[0], self.cache, seen_as)

    def keep_compiled_code(self) -> None:
        if (self.cache / INDUCTOR).exists():
            self._compiled_code.keep(self.cells)

    def remove(self, cell: Cell) -> None:
        self.run.results.cells.remove(cell)
        self.cells.remove(cell)

    def _leave_out(self, cell: Cell, why: str) -> None:
        self.run.results.left_out[cell.config.attention_name] = why
        self.remove(cell)

    def _give_a_first_answer(self, attention_ms: float | None, rows_left_out: int) -> None:
        results, recorded = self.run.results, self.recorded
        compiles = recorded.habits.compile != "eager"
        answer = FirstAnswer(
            step_ms=recorded.step_ms,
            attention_ms=attention_ms,
            uncompiled=compiles,
            held_up=self._was_held_up,
            new_shapes=recorded.only_new_shapes,
            written_out=bool(recorded.written_out),
        )
        answer = results.first_answers.setdefault(self.cells[0].baseline, answer)
        self.run.save()
        measure = self._measure(results.measure)
        rows = sum(cell.status in ("ok", "pending") for cell in self.cells) - rows_left_out
        window = _WINDOWS_IN_A_TURN * max(measure.seconds, measure.min_steps * recorded.step_ms / 1000)
        seconds = next_look(measure.trials, done=0) * (self._seconds_to_start + rows * window)
        compiling = ", and the time to compile" if compiles or any(x.config.compile.enabled for x in self.cells) else ""
        if self._is_searching:
            compiling = ". The search adds compiled rows, which can take several minutes"
        rest = f"Timing {numbers.counted(rows, 'row')} takes about {numbers.roughly(seconds)} s{compiling}."
        self.run.progress.note(f"{first_answer_note(answer)} {rest}")

    def _measure(self, measure: MeasureSettings) -> MeasureSettings:
        """Steps of seconds need few to be timed well, unless the user has said how many."""
        is_slow = self.recorded.step_ms > _SLOW_STEP_MS and "min_steps" not in measure.model_fields_set
        return measure.model_copy(update={"min_steps": _FEWEST_SLOW_STEPS}) if is_slow else measure

    def start(self, turns: list[TrialJob], place: int, wave: int) -> Launched:
        ids = sorted(turn.id for turn in turns)
        # Each start compiles other rows first. The last may never be timed, so no row's cold compile is theirs alone.
        first = place * len(ids) // min(wave, len(ids)) % len(ids)
        turns = [replace(turn, measure=self._measure(turn.measure)) for turn in turns]
        ahead = ids[first:] + ids[:first] if wave > 1 else None
        orders = ScriptOrders(self.config, turns, ahead, self._is_short, self._some_row_compiles)
        orders = replace(
            orders,
            compares_in_company=self._is_searching and wave > 1,
            compared=[cell.id for cell in self.cells if cell.check and cell.check.against_as_is is not None],
            changing_sizes=self.recorded.habits.changing_sizes,
        )
        return self._start(f"start-{next(self._numbers)}", orders)

    def blame(self, turns: list[TrialJob], child: Launched, failure: Failed) -> tuple[TrialJob, Failed] | None:
        assert isinstance(child, Start)
        if child.start_again:
            return None
        turn = next((turn for turn in turns if child.began[-1:] == [turn.id]), turns[0])
        is_its_own = failure.is_the_rows_own or (failure.in_attention and failure.status in ("wrong", "unsupported"))
        if child.has_ended_well and child.orders.is_short == self._is_short:
            self._make_do_with(child, len(turns))
        if child.has_ended_well:
            return None
        if child.orders.ahead is not None and not is_its_own:
            self.run.progress.note(f"The script now starts alone, since one of several failed: {failure.reason}.")
            return turn, replace(failure, in_doubt=True)
        if not child.began:
            reason = self._why_it_does_not_train(child, failure).reason
            raise InputError(f"when it was started again, {reason}", details=child.last_lines())
        # The script may have failed for a reason of its own, or for what an earlier row left behind.
        in_doubt = len(turns) > 1 and not (is_its_own or failure.in_attention) and failure.status != "timeout"
        return turn, replace(failure, in_doubt=in_doubt, log=self.log.name)

    def _make_do_with(self, start: Start, turns: int) -> None:
        """The script has ended before its rows were timed."""
        if self._is_short or start.steps < FEWEST_STEPS:
            raise InputError(_too_few(start.steps), details=start.last_lines())
        self.most_turns = max(1, min(len(set(start.began)) // 2, turns - 1))
        if turns == 1 or start.steps < _STEPS_OF_A_TURN:
            self._is_short, self.most_turns = True, 1
            SameSteps.of_a_short_training(start.steps, _STEPS_OF_A_TURN).save(self.cache)
            self.run.progress.note(f"The script has only {start.steps} steps, so each row gets starts of its own.")

    def _start(self, name: str, orders: ScriptOrders) -> Start:
        results = self.run.results
        if results.protection != "none":  # a resumed run cannot take that back
            results.protection = self.rules.mechanism if self.rules else "none"
        return Start(orders, self.cache / name, self.log, self.rules, results.measure.timeout, self._learn_from)

    def _learn_from(self, start: Start) -> None:
        """Called as each start is closed."""
        results, note = self.run.results, self.run.progress.note
        results.switched_off = sorted({*results.switched_off, *start.switched_off})
        for work in start.repeated_work:
            path = str(work.path.relative_to(Path.cwd()) if work.path.is_relative_to(Path.cwd()) else work.path)
            results.repeated_work[path] = round(work.seconds, 1)
            note(repeated_work_note(path, work.seconds, self.script))
        if SameSteps.load(self.cache):
            self.most_turns = 1
        if start.start_again:
            self.rules = start.start_again.rules
            if start.start_again.note:
                note(start.start_again.note)

    def _why_it_does_not_train(self, start: Start, failure: Failed) -> Failed:
        if failure.status == "timeout":
            cause = f"the script did not get through its first steps in {start.timeout:g} s"
        elif not start.has_ended_well:
            oom = "Its first steps are recorded uncompiled, so try a smaller batch"
            cause = f"the script fails as it is: {failure.reason}"
            failure = Failed(failure.status, cause, advice=oom if failure.status == "oom" else None)
        elif start.steps:
            cause = _too_few(start.steps)
        elif start.backward_passes:
            cause = f"the script has ended, and {NO_OPTIMIZER}"
        elif start.has_imported_torch:
            cause = "the script has ended without a backward pass or an optimizer step. Make it train"
        else:
            cause = "the command ended without importing torch in a Python that attnbench could reach"
        return replace(failure, cause=cause, log=self.log.name)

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


def _too_few(steps: int) -> str:
    return (
        f"the script ends after {numbers.counted(steps, 'step')}, and timing one backend takes {FEWEST_STEPS}. "
        "Let it train for longer: attnbench stops it when it is done"
    )
