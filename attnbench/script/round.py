"""A later start of a script, in which the rows take turns.

After the script's first step, `Round.steps` goes through the turns twice:

1. It applies the row's changes, lets the script compile, waits at the gate, and times a window. If the steps differ,
   `turns.py` then times this row or an earlier one for longer, until all have had the same work.
2. It applies them again, has `after_windows.py` prove what ran and check the backend, and sends `Timed`. In the first
   round, all rows are compared with `as_is` before that. Any earlier, layers that start at zero would hide faults.

All windows come first, since the profiler leaves launches slower once it has been attached.
"""

import faulthandler
import gc
import math
import time
from collections.abc import Callable, Generator, Iterator
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean, median, median_low
from typing import Any

import torch
from torch import nn

from attnbench.attention import compat
from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.gradients import in_a_backward_pass, is_outside_training
from attnbench.attention.intercept.written_out.places import swap_at
from attnbench.changes import Changes
from attnbench.changes.model import MODEL
from attnbench.loop.compile import allow_warm_starts
from attnbench.loop.compile_log import CompileLog, CompileTimer
from attnbench.loop.tuning import let_inductor_take, tuning_lock
from attnbench.nested import shapes_in
from attnbench.processes.messages import Began, Failed, Resting, ScriptOrders, Timed
from attnbench.profiling.trace import synchronize
from attnbench.results.record import Compile, Trial
from attnbench.script import channel
from attnbench.script.after_windows import verify_and_profile
from attnbench.script.against_as_is.rows import AgainstAsIs, Verdict
from attnbench.script.graphs import RowsGraphs, spoils_the_compiler
from attnbench.script.own_slips import SlipsOfARound
from attnbench.script.own_starts import SameSteps
from attnbench.script.record import FirstStart
from attnbench.script.recording import Recording
from attnbench.script.refusals import make_the_call
from attnbench.script.row import Counts, ScriptRow
from attnbench.script.same_work import mean_size
from attnbench.script.steps import StepHooks, failure_in_the_script
from attnbench.script.timed_steps import Step
from attnbench.script.tokens import TokenCount
from attnbench.script.turns import Turns
from attnbench.timing.finite_weights import require_finite_weights
from attnbench.timing.timer import time_window
from attnbench.timing.window import clock_of, timed_trial, wait_at_the_gate
from attnbench.user_code import run_file

_STEPS_AFTER_THE_GATE = 3  # where the window has its fixed place
_STEPS_OF_A_FURTHER_WINDOW = 3  # often a row lacks only one or two
_TOO_SHORT = Failed("unsupported", "the training is too short for one")
_NO_USUAL_STEP = Failed("unsupported", "each step that was tried for it had a new shape, or an unusual size")
_LIKE_PACE = 0.03
_STDERR = 2  # the script may have replaced sys.stderr


def follow_orders(folder: Path) -> None:
    """Called in each Python of a ranked command, once it has imported torch."""
    faulthandler.enable(_STDERR)  # a crash's log then says where
    channel.send(channel.AsksForOrders())
    while (orders := channel.receive()) is None:  # that opened a gate, for another process
        pass
    Changes(orders.config).apply_at_the_start()
    if orders.turns:
        Round(folder, orders)
    else:
        FirstStart(folder, looks_further=orders.some_row_compiles)


class Round(StepHooks):
    def __init__(self, folder: Path, orders: ScriptOrders) -> None:
        self.orders, self.recorded_in = orders, folder.with_name("recording")
        self.recording = Recording.load(self.recorded_in)
        self.turns = Turns(orders.turns[0].measure, lambda steps: self.ranks.gather(steps))
        self._same_steps = SameSteps.load(folder.parent)
        self._applied: ScriptRow | None = None
        self._current, self._graphs = self._new_step(), 0
        self._slips = SlipsOfARound()
        # All rows must measure their steps alike, and compiled or written-out attention shows no shapes.
        has_plain_calls = self.recording.kinds and not self.recording.places
        self._hides_shapes = self.recording.compiles or orders.some_row_compiles or not has_plain_calls
        changes = (Changes(turn.config, self.recording.habits) for turn in orders.turns)
        self._some_row_stops_compiling = any("compile" in x.by_name and not x.compiles_the_model for x in changes)
        super().__init__(folder)
        self.passes_a_step = self.recording.backward_passes

    @cached_property
    def _compiler(self) -> CompileTimer:
        """Made after the first step, since a script's `torch.compiler.reset()` would switch it off."""
        return CompileTimer()

    def _new_step(self) -> Step:
        return Step(counts=Counts(TokenCount(*self.recording.shared_pass or ())))

    def ends_a_step(self) -> bool:
        # One that joins later, as a discriminator's does, would otherwise make two steps of one.
        idle = self.recording.idle_optimizers
        if sum(self.optimizers.get(each) not in idle for each in set(self.stepped)) < self.recording.optimizers:
            return False
        step, self._current = self._current, self._new_step()
        step.number, step.ms = self.step + 1, 1000 * (time.perf_counter() - self.step_began)
        shapes = (step.counts.inputs or step.counts.batches) if self._hides_shapes else step.counts.shapes
        step.shape, step.size = tuple(dict.fromkeys(shapes)), sum(map(math.prod, shapes)) or 1
        step.other_events, step.counts.backward_passes = self.non_training_events, self.passes_in_this_step
        step.calls_without_gradients, MODEL.calls_without_gradients = self._signs_of_sampling(step.counts), 0
        step.counts.loader_seconds, self.loader_seconds = self.loader_seconds, 0.0
        graphs = compat.graphs_compiled() + self._compiler.cuda_graphs  # a shape's second step records its CUDA graph
        step.compiled, self._graphs = graphs != self._graphs, graphs
        self.turns.add(step)
        return True

    def _signs_of_sampling(self, counts: Counts) -> int:
        """Count only calls that every row would show. Or one row's sampling would be timed, and another's left out."""
        if self._some_row_stops_compiling:
            return 0
        # Attention that is written out makes a call only where it is swapped.
        return MODEL.calls_without_gradients + (0 if self.recording.places else counts.calls_beside_the_training)

    def on_batch(self, batch: Any) -> None:
        if self._hides_shapes:
            self._current.counts.batches += shapes_in(batch)

    def on_inputs(self, shapes: list[torch.Size]) -> None:
        self._current.counts.inputs += shapes

    def after_backward(self) -> None:
        self._current.counts.tokens.end_pass()

    def on_call(self, route: Route, original: Callable[..., Any], arguments: Any, named: Any) -> Any:
        step, q = self._current, (*arguments, *named.values())[0]
        if self._applied:
            self._applied.eager_calls += 1
        step.counts.calls += not in_a_backward_pass()
        if not torch.is_grad_enabled():
            step.counts.calls_without_gradients += 1
            step.counts.calls_beside_the_training += is_outside_training() and not MODEL.is_running
        elif not q.is_nested:
            step.counts.shapes.append(q.shape)
        step.counts.tokens.add(route, arguments, named)
        self._slips.add(route, arguments, named, self.non_training_events, step.counts.calls_without_gradients)
        return make_the_call(route, original, arguments, named, lambda error: self.halt(failure_in_the_script(error)))

    def steps(self) -> Generator[None, None, None]:
        self._set_up()
        rows: list[ScriptRow] = []
        for turn in self.orders.turns:
            rows.append(ScriptRow(turn, self.recording, self.recorded_in, self.device, self, self.weights, rows))
        if self.orders.ahead is not None:
            yield from self._compile_ahead(sorted(rows, key=lambda row: (self.orders.ahead or []).index(row.turn.id)))
        windows = yield from self._windows(rows[:1] if self._same_steps else rows)
        chosen = self._chosen_steps(len(windows))
        trials = self._trials(rows, [trial for trial, _ in windows], chosen)
        self._rest()
        verdicts = yield from self._against_as_is(rows[: len(trials)])
        if self.orders.compares_in_company:
            self._require_room()
        self._rest()
        for place, (row, trial, (window, compiled), steps) in enumerate(
            zip(rows, trials, windows, chosen, strict=False)
        ):
            if (verdict := verdicts.get(row.changes, Verdict())).failure:
                self._switch_to(None)
                self.say(Began(id=row.turn.id))
                self.halt(verdict.failure())
            self._switch_to(row)
            self.turns.begin(place)
            row.are_latest_usual = partial(self.turns.are_latest_usual, steps)
            if len(trials) > 1:
                yield
            profile = row.turn.profile and not self.orders.is_short
            profiled, trace = yield from verify_and_profile(row, steps, self.folder, profile=profile)
            if trace.graph_launches and compiled:
                compiled.cuda_graphs = True
            require_finite_weights(row.optimizers())
            trial.suspect_calls = self._slips.found()
            notes = verdict.notes + (row.router.left.notes if row.router and row.router.left else [])
            self.say(Timed(trial, compiled, verdict.share, notes, _is_alike(window, trial)))
            if row.turn.profile:
                self.say(profiled or (_NO_USUAL_STEP if profile else _TOO_SHORT))

    def _rest(self) -> None:
        if self.orders.compares_in_company:
            synchronize(self.device)
            if self.device.type == "cuda":
                torch.cuda.empty_cache()
            self.say(Resting())
            channel.receive()

    def _against_as_is(self, rows: list[ScriptRow]) -> Generator[None, None, dict[Changes, Verdict]]:
        due = [row for row in rows if row.turn.round == 0 and row.turn.id not in self.orders.compared]
        changes = [row.changes for row in due if row.changes.words_beyond()]
        if not changes:
            return {}
        self._switch_to(None)
        differs = bool(self.recording.slips.different_function)
        check = AgainstAsIs(self.recording.habits, self.device, self.ranks, is_another_function=differs)
        self.before_backward = check.before_backward
        return (yield from check.verdicts(changes, has_steps_to_spare=not self.orders.is_short))

    def _windows(self, rows: list[ScriptRow]) -> Generator[None, None, list[tuple[Trial, Compile | None]]]:
        """Time the rows, or as many of them as this start can time fairly."""
        windows: list[tuple[Trial, Compile | None]] = []
        for place, row in enumerate(rows):
            others = _with_other_graphs(rows, row)
            before, held = self._allocated(), sum(other.planned_bytes for other in others)
            has_anothers_pool = bool(others) and self._compiler.cuda_graphs > 0
            self.turns.begin(place)
            trial, compiled = yield from self._first_window(row)
            if self.orders.ahead is not None:
                self._require_room()
            if has_anothers_pool:  # all CUDA graphs of a process share one, and it is never given back
                trial.memory = None
            if trial.memory:  # less what the other backends have planned, which is kept for their proofs
                trial.memory.peak_bytes -= held
                trial.memory.reserved_bytes = None if held else trial.memory.reserved_bytes
            row.planned_bytes += max(0, self._allocated() - before)
            windows.append((trial, compiled))
            is_spoilt = any(self.ranks.gather(spoils_the_compiler(compiled)))
            if not self._same_steps:
                yield from self.turns.even_out(lambda place: self._further_window(rows[place]))
            if len(rows) > 1 and self._needs_own_starts(row):
                del self.turns.rows[1:]
                first = self.turns.work.shortest_window()
                self._same_steps = SameSteps([step.number for step in first], mean_size(first))
                if not self.ranks.index:
                    self._same_steps.save(self.folder.parent)
                return windows[:1]
            if is_spoilt and others:
                break
        self.turns.begin(None)
        return windows

    def _needs_own_starts(self, row: ScriptRow) -> bool:
        shows_no_change = not self.orders.changing_sizes and len({step.shape for step in self.turns.history}) == 1
        are_hidden = row.compiles_other_shapes and shows_no_change
        work = self.turns.work
        return any(self.ranks.gather(are_hidden)) or work.has_a_trend or not all(work.chosen())

    def _chosen_steps(self, rows: int) -> list[list[Step]]:
        if not self._same_steps:
            return self.turns.work.chosen()[:rows]
        steps = [step for step in self.turns.rows[0].timed if step.number in self._same_steps.numbers]
        usual_events = median_low(step.other_events for step in steps)
        return [[step for step in steps if not step.compiled and step.other_events <= usual_events] or steps]

    def _trials(self, rows: list[ScriptRow], first_windows: list[Trial], chosen: list[list[Step]]) -> list[Trial]:
        work, trials = self.turns.work, []
        counted = [row.tokens_in(steps) for row, steps in zip(rows, chosen, strict=False)]
        known, recurring = [each for each in counted if each], work.recurring_work()
        for row, window, own, steps, tokens in zip(rows, first_windows, work.rows, chosen, counted, strict=False):
            trials.append(trial := row.narrowed(window, own, steps))
            if tokens:  # with the share of padding that all rows had together, since each row's own is chance
                trial.slots = tokens[1]
                trial.tokens = round(tokens[1] * sum(real for real, _ in known) / sum(slots for _, slots in known))
            trial.left_out_ms = [step.ms for step in work.left_out(own) if step not in steps]
            trial.left_out_share = sum(trial.left_out_ms) / sum(step.ms for step in own.timed)
            if recurring:
                cost_ms, trial.left_out_every = recurring
                trial.left_out_share = cost_ms / (cost_ms + trial.left_out_every * fmean(trial.step_ms))
            trial.had_other_work = bool(self._same_steps and self._same_steps.differ_from(steps))
            if not self.orders.is_short:  # or its steps are what they are
                trial.cycle, trial.shape_cost_ms = work.cycle, work.shape_cost_ms(own)
            trial.shapes = work.shapes() if trial.shape_cost_ms is not None or trial.under_cuda_graphs else None
        return trials

    def _set_up(self) -> None:
        kind = self.recording.device.type
        self.device = torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
        if kind == "cuda" and self.ranks.count == 1:
            self.device = self.recording.device
        parameters = (x for x in gc.get_objects() if issubclass(type(x), nn.Parameter) and x.device == self.device)
        self.weights = [getattr(x, "_local_tensor", x) for x in parameters]
        for plugin in self.orders.turns[0].workplace.plugins:
            run_file(Path(plugin))
        swap_at(self.recording.places)
        MODEL.changing_sizes = self.orders.changing_sizes
        if self._hides_shapes:
            self.watch_inputs()
        allow_warm_starts()
        self._rows_graphs = RowsGraphs()
        torch.compiler.set_stance("default")

    def _compile_ahead(self, rows: list[ScriptRow]) -> Iterator[None]:
        """Other starts do this at the same time. Each finds in the cache what the others have compiled."""
        let_inductor_take(tuning_lock(self.folder.parent), for_good=False)
        for row in [] if self._same_steps else [row for row in rows if row.config.compile.enabled]:
            before = self._allocated()
            with self._compiling(row) as log:
                for _ in range(row.starting_steps):
                    yield
            row.compiled_ahead = self._rows_graphs.summary(row, log)
            row.planned_bytes = max(0, self._allocated() - before)
            if _with_other_graphs(rows, row) and spoils_the_compiler(row.compiled_ahead):
                raise RuntimeError("it breaks a graph, or meets the recompile limit")

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0

    def _require_room(self) -> None:
        if self.device.type == "cuda" and torch.cuda.memory_stats(self.device)["num_alloc_retries"]:
            raise RuntimeError("the other starts leave it too little memory to run at full speed")

    def _switch_to(self, row: ScriptRow | None) -> None:
        if self._applied:
            require_finite_weights(self._applied.optimizers())  # or the next row would be blamed
            self._applied.changes.end_turn()
        self._applied = row
        if row:
            self.say(Began(id=row.turn.id))
            row.changes.begin_turn()

    def _compiling(self, row: ScriptRow) -> CompileLog:
        self._switch_to(row)
        return self._rows_graphs.log_for(row)

    def _first_window(self, row: ScriptRow) -> Generator[None, None, tuple[Trial, Compile | None]]:
        log = self._compiling(row)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        clock, turn = clock_of(row), row.turn
        with log:
            numbers = self._same_steps.numbers if self._same_steps else []
            first, exactly = (numbers[0], numbers[-1] - numbers[0] + 1) if numbers else (0, None)
            for _ in range(max(row.starting_steps, first - 1 - _STEPS_AFTER_THE_GATE - self.step)):
                yield
            wait_at_the_gate(row, clock, self.say, channel.receive)
            while self.step < first - 1:
                yield
            trial = yield from timed_trial(row, clock, turn.measure, log.timer, lambda: None, turn.round, exactly)
        self.turns.add_window(trial.step_ms)
        # A graph is recorded when its shape comes for the second time, which few do in a window.
        trial.under_cuda_graphs |= row.asks_for_cuda_graphs and not log.cuda_graphs_skipped
        trial.compile_seconds += row.compiled_ahead.seconds if row.compiled_ahead else 0
        return trial, self._rows_graphs.summary(row, log) if row.config.compile.enabled else None

    def _further_window(self, row: ScriptRow) -> Generator[None, None, list[float]]:
        if self._applied is not row:
            self._switch_to(row)
            yield
        step_seconds = median(step.ms for step in self.turns.rows[0].timed) / 1000
        short = {"min_steps": _STEPS_OF_A_FURTHER_WINDOW, "seconds": row.turn.measure.seconds / 4}
        window = yield from time_window(clock_of(row), row.turn.measure.model_copy(update=short), step_seconds)
        return window.step_ms


def _is_alike(first_window: Trial, trial: Trial) -> bool:
    return math.isclose(first_window.it_per_s, trial.it_per_s, rel_tol=_LIKE_PACE)


def _with_other_graphs(rows: list[ScriptRow], row: ScriptRow) -> list[ScriptRow]:
    return [other for other in rows if other is not row and not other.shares_graphs_with(row)]
