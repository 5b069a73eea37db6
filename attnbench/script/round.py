"""A later start of a script, in which the rows take turns.

After the script's first step, `Round.steps` goes through the turns twice:

1. It applies the row's changes, lets the script compile, waits at the gate, and times a window. If the steps differ,
   `turns.py` then times this row or an earlier one for longer, until all have had the same work.
2. It applies them again, profiles a step to prove which graph and kernels ran, checks the backend, and sends `Timed`.

All windows come first, since the profiler leaves launches slower once it has been attached.
"""

import gc
import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from attnbench.attention import compat
from attnbench.attention.backend import UnavailableError
from attnbench.attention.check.case import circumstances
from attnbench.attention.intercept.dispatch import Route, forward, traced_graphs
from attnbench.attention.intercept.gradients import in_a_backward_pass
from attnbench.changes import Changes
from attnbench.config.schema import CompileSettings
from attnbench.loop.compile import allow_warm_starts, many_graphs
from attnbench.loop.compile_log import CompileLog
from attnbench.loop.tuning import let_inductor_take, tuning_lock
from attnbench.processes.messages import Began, Failed, Profiled, ScriptOrders, Timed
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.kernels import families
from attnbench.profiling.profile import profile_steps
from attnbench.profiling.trace import Trace, traced
from attnbench.results.record import Compile, Trial
from attnbench.script import channel
from attnbench.script.apart import apart_from_the_script
from attnbench.script.own_starts import SameSteps
from attnbench.script.record import FirstStart
from attnbench.script.recording import Recording
from attnbench.script.row import Counts, ScriptRow
from attnbench.script.same_work import mean_size
from attnbench.script.steps import StepHooks, failure_in_the_script
from attnbench.script.timed_steps import Step
from attnbench.script.tokens import TokenCount
from attnbench.script.turns import Turns
from attnbench.source_lines import calling_line
from attnbench.timing.timer import time_window
from attnbench.timing.window import clock_of, timed_trial, wait_at_the_gate
from attnbench.user_code import run_file
from attnbench.verify.calls import CallCheck

_STEPS_AFTER_THE_GATE = 3  # where the window has its fixed place
_NO_PROFILE = Failed("unsupported", "the training is too short for one")


def follow_orders(folder: Path) -> None:
    """Called in each Python of a ranked command, once it has imported torch."""
    channel.send(channel.AsksForOrders())
    while (orders := channel.receive()) is None:  # that opened a gate, for another process
        pass
    Changes(orders.config).apply_at_the_start()
    if orders.turns:
        Round(folder, orders)
    else:
        FirstStart(folder)


class Round(StepHooks):
    def __init__(self, folder: Path, orders: ScriptOrders) -> None:
        self.orders, self.recorded_in = orders, folder.with_name("recording")
        self.recording = Recording.load(self.recorded_in)
        self.turns = Turns(orders.turns[0].measure, lambda steps: self.ranks.gather(steps))
        self._same_steps = SameSteps.load(folder.parent)
        self._applied: Changes | None = None
        self._current, self._eager_calls, self._graphs = self._new_step(), 0, 0
        super().__init__(folder)
        self.passes_a_step = self.recording.backward_passes

    def _new_step(self) -> Step:
        return Step(counts=Counts(TokenCount(*self.recording.shared_pass or ())))

    def ends_a_step(self) -> bool:
        # One that joins later, as a discriminator's does, would otherwise make two steps of one.
        idle = self.recording.idle_optimizers
        if sum(self.optimizers.get(each) not in idle for each in set(self.stepped)) < self.recording.optimizers:
            return False
        step, self._current = self._current, self._new_step()
        step.number, step.ms = self.step + 1, 1000 * (time.perf_counter() - self.step_began)
        step.shape, step.size = tuple(dict.fromkeys(step.counts.shapes)), sum(map(math.prod, step.counts.shapes)) or 1
        step.other_events, step.counts.backward_passes = self.non_training_events, self.passes_in_this_step
        step.counts.loader_seconds, self.loader_seconds = self.loader_seconds, 0.0
        step.compiled, self._graphs = compat.graphs_compiled() != self._graphs, compat.graphs_compiled()
        self.turns.add(step)
        return True

    def on_batch(self, batch: Any) -> None:
        """Compiled code hides the shapes of its calls, so those of the batch stand in."""
        if self.recording.compile_mode != "eager":
            tensors = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
            self._current.counts.shapes += [x.shape for x in tensors if isinstance(x, Tensor) and not x.is_nested]

    def after_backward(self) -> None:
        self._current.counts.tokens.end_pass()

    def on_call(self, route: Route, original: Callable[..., Any], arguments: Any, named: Any) -> Any:
        step, q = self._current, (*arguments, *named.values())[0]
        self._eager_calls += 1
        step.counts.calls += not in_a_backward_pass()
        if not torch.is_grad_enabled():
            step.calls_without_gradients += 1
        elif self.recording.compile_mode == "eager" and not q.is_nested:
            step.counts.shapes.append(q.shape)
        step.counts.tokens.add(route, arguments, named)
        try:
            return forward(route, original, arguments, named)
        except UnavailableError as error:
            self.halt(failure_in_the_script(error.at(calling_line())))

    def steps(self) -> Generator[None, None, None]:
        self._set_up()
        rows = [
            ScriptRow(turn, self.recording, self.recorded_in, self.device, self, self.weights)
            for turn in self.orders.turns
        ]
        if self.orders.ahead is not None:
            yield from self._compile_ahead(sorted(rows, key=lambda row: (self.orders.ahead or []).index(row.turn.id)))
        windows = yield from self._windows(rows[:1] if self._same_steps else rows)
        chosen = self._chosen_steps(len(windows))
        trials = self._trials(rows, [trial for trial, _ in windows], chosen)
        for row, trial, (_, compiled), steps in zip(rows, trials, windows, chosen, strict=False):
            if len(trials) > 1:
                self._switch_to(row)
                yield
            profiled = yield from self._verify_and_profile(row, trial, compiled, steps, first=row is rows[0])
            self.say(Timed(trial, compiled))
            if row.turn.profile:
                self.say(profiled or _NO_PROFILE)

    def _windows(self, rows: list[ScriptRow]) -> Generator[None, None, list[tuple[Trial, Compile | None]]]:
        """Time the rows, or as many of them as this start can time fairly."""
        windows: list[tuple[Trial, Compile | None]] = []
        for place, row in enumerate(rows):
            before, held = self._allocated(), sum(other.planned_bytes for other in rows if other is not row)
            self.turns.begin(place)
            trial, compiled = yield from self._first_window(row)
            if self.orders.ahead is not None and self._ran_short_of_memory():
                raise RuntimeError("the other starts leave it too little memory to run at full speed")
            if trial.memory:  # less what the other backends have planned, which is kept for their proofs
                trial.memory.peak_bytes -= held
                trial.memory.reserved_bytes = None if held else trial.memory.reserved_bytes
            row.planned_bytes += max(0, self._allocated() - before)
            windows.append((trial, compiled))
            spoils_the_compiler = any(self.ranks.gather(_spoils_the_compiler(compiled)))
            if not self._same_steps:
                yield from self.turns.even_out(lambda place: self._further_window(rows[place]))
            if len(rows) > 1 and self._needs_own_starts(row):
                del self.turns.rows[1:]
                first = self.turns.work.shortest_window()
                self._same_steps = SameSteps([step.number for step in first], mean_size(first))
                if not self.ranks.index:
                    self._same_steps.save(self.folder.parent)
                return windows[:1]
            if spoils_the_compiler:
                break
        self.turns.begin(None)
        return windows

    def _needs_own_starts(self, row: ScriptRow) -> bool:
        are_hidden = row.compiles_other_shapes and len({step.shape for step in self.turns.history}) == 1
        work = self.turns.work
        return any(self.ranks.gather(are_hidden)) or work.has_a_trend or not all(work.chosen())

    def _chosen_steps(self, rows: int) -> list[list[Step]]:
        if not self._same_steps:
            return self.turns.work.chosen()[:rows]
        steps = [step for step in self.turns.rows[0].timed if step.number in self._same_steps.numbers]
        return [[step for step in steps if not step.compiled] or steps]

    def _trials(self, rows: list[ScriptRow], first_windows: list[Trial], chosen: list[list[Step]]) -> list[Trial]:
        work, trials = self.turns.work, []
        counted = [row.tokens_in(steps) for row, steps in zip(rows, chosen, strict=False)]
        known = [each for each in counted if each]
        for row, window, own, steps, tokens in zip(rows, first_windows, work.rows, chosen, counted, strict=False):
            trials.append(trial := row.narrowed(window, own, steps))
            if tokens:  # with the share of padding that all rows had together, since each row's own is chance
                trial.slots = tokens[1]
                trial.tokens = round(tokens[1] * sum(real for real, _ in known) / sum(slots for _, slots in known))
            trial.left_out_ms = [step.ms for step in work.left_out(own) if step not in steps]
            trial.left_out_share = sum(trial.left_out_ms) / sum(step.ms for step in own.timed)
            trial.had_other_work = bool(self._same_steps and self._same_steps.differ_from(steps))
            trial.cycle, trial.shape_cost_ms = work.cycle, work.shape_cost_ms(own)
            trial.shapes = None if trial.shape_cost_ms is None else work.shapes()
        return trials

    def _set_up(self) -> None:
        kind = self.recording.kinds[0].device.type
        self.device = torch.device(kind, torch.cuda.current_device()) if kind == "cuda" else torch.device(kind)
        if kind == "cuda" and self.ranks.count == 1:
            self.device = self.recording.kinds[0].device
        parameters = (x for x in gc.get_objects() if issubclass(type(x), nn.Parameter) and x.device == self.device)
        self.weights = [getattr(x, "_local_tensor", x) for x in parameters]
        for plugin in self.orders.turns[0].workplace.plugins:
            run_file(Path(plugin))
        allow_warm_starts()
        self._limits = compat.recompile_limits()
        torch.compiler.set_stance("default")

    def _compile_ahead(self, scripts: list[ScriptRow]) -> Iterator[None]:
        """Other starts do this at the same time. Each finds in the cache what the others have compiled."""
        let_inductor_take(tuning_lock(self.folder.parent), for_good=False)
        for script in scripts if self.recording.compile_mode != "eager" and not self._same_steps else ():
            before = self._allocated()
            with self._compiling(script) as log:
                for _ in range(script.starting_steps):
                    yield
            script.compiled_ahead, script.planned_bytes = (
                log.summary(only=_graphs_with_attention()),
                max(0, self._allocated() - before),
            )
            if _spoils_the_compiler(script.compiled_ahead):
                raise RuntimeError("it breaks a graph, or meets the recompile limit")

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0

    def _ran_short_of_memory(self) -> bool:
        return self.device.type == "cuda" and bool(torch.cuda.memory_stats(self.device)["num_alloc_retries"])

    def _switch_to(self, script: ScriptRow) -> None:
        self.say(Began(id=script.turn.id))
        if self._applied:
            self._applied.end_turn()
        self._applied = script.changes
        script.changes.begin_turn()

    def _compiling(self, script: ScriptRow) -> CompileLog:
        self._switch_to(script)
        # Each backend gets the room for graphs that the script has, on top of those that the others have taken.
        taken = max(self._graphs_of_each_function(), default=0)
        compat.set_recompile_limits(*(limit + taken for limit in self._limits))
        return CompileLog(after_a_switch=bool(traced_graphs) and not script.compiled_ahead)

    def _first_window(self, script: ScriptRow) -> Generator[None, None, tuple[Trial, Compile | None]]:
        log = self._compiling(script)
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        clock, turn = clock_of(script), script.turn
        with log:
            numbers = self._same_steps.numbers if self._same_steps else []
            first, exactly = (numbers[0], numbers[-1] - numbers[0] + 1) if numbers else (0, None)
            for _ in range(max(script.starting_steps, first - 1 - _STEPS_AFTER_THE_GATE - self.step)):
                yield
            wait_at_the_gate(script, clock, self.say, channel.receive)
            while self.step < first - 1:
                yield
            trial = yield from timed_trial(script, clock, turn.measure, log.timer, lambda: None, turn.round, exactly)
        self.turns.add_window(trial.step_ms)
        trial.compile_seconds += script.compiled_ahead.seconds if script.compiled_ahead else 0
        return trial, log.summary(
            script.compiled_ahead, _graphs_with_attention()
        ) if script.config.compile.enabled else None

    def _further_window(self, script: ScriptRow) -> Generator[None, None, list[float]]:
        if self._applied is not script.changes:
            self._switch_to(script)
            yield
        step_seconds = median(step.ms for step in self.turns.rows[0].timed) / 1000
        window = yield from time_window(clock_of(script), script.turn.measure, step_seconds)
        return window.step_ms

    def _graphs_of_each_function(self) -> Iterator[int]:
        for graph in traced_graphs:
            yield 1 + int(graph.compile_id.rpartition("/")[2].partition("_")[0])

    def _verify_and_profile(
        self, script: ScriptRow, trial: Trial, compiled: Compile | None, steps: list[Step], *, first: bool
    ) -> Generator[None, None, Profiled | None]:
        turn, profiled, self._eager_calls = script.turn, None, 0
        if turn.profile and not self.orders.is_short:
            file = self.folder / turn.trace.name if turn.trace and not self.ranks.index else None
            profiled, trace = yield from profile_steps(script, None, file)
        else:
            trace = yield from traced(self.device, 1)
        self._require_proof(script, trace)
        if trace.graph_launches and compiled:
            compiled.cuda_graphs = True
            trial.memory = trial.memory if first else None  # all backends' CUDA graphs share one pool
        apart_from_the_script(self.device, lambda: self._check_again(script))
        if profiled and (difference := script.how_the_steps_differ(steps)):
            profiled = replace(profiled, note=difference)
        elif profiled:
            phases_ms = profiled.profile.phases_ms
            times = apart_from_the_script(self.device, lambda: AttentionTimer(script).measure_within(phases_ms))
            profiled = replace(profiled, profile=profiled.profile.model_copy(update=times))
        self.ranks.gather(None)  # no rank's check has failed
        return profiled

    def _require_proof(self, script: ScriptRow, trace: Trace) -> None:
        """Switching compiled code can fail without a sign, and then every row would time the first one's graph."""
        prefix = "Torch-Compiled Region: "
        ran = {name.removeprefix(prefix) for name in trace.operators if name.startswith(prefix)}
        labels = {graph.label for graph in traced_graphs if graph.compile_id in ran}
        if labels - {script.label}:
            raise RuntimeError("the script ran a graph that was compiled for another backend")
        if not labels and not self._eager_calls:
            raise RuntimeError("no attention call reached this backend, as where a script replays its own CUDA graph")
        own = {family.pattern for family in script.backend.kernels or () if not family.fallback}
        found = {family.pattern: family.family for family in families(trace.kernels) if not family.fallback}
        if own and found and not own & found.keys() and not self.recording.unswapped:
            raise RuntimeError(f"{' and '.join(sorted(found.values()))} kernels ran, and none of this backend's")

    def _check_again(self, script: ScriptRow) -> None:
        if script.router:
            calls = script.router.calls_planned()
            with circumstances("on a batch that it has just trained on"), many_graphs():
                CallCheck(script, CompileSettings()).check(calls, sharp=script.turn.profile)


def _graphs_with_attention() -> set[str]:
    """Others, such as a compiled optimizer's, are compiled once for all rows, and belong to none."""
    return {graph.compile_id for graph in traced_graphs}


def _spoils_the_compiler(compiled: Compile | None) -> bool:
    """Whether the next backend would get this one's graphs.

    Dynamo gives up for good on a function that breaks in a loop or meets its limit, and does not trace again what lies
    between two breaks.
    """
    return bool(compiled and (compiled.breaks or compiled.back_to_eager))
