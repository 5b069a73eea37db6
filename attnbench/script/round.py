"""A later start of a script, in which the rows take turns.

After the script's first step, `Round.steps` goes through the turns twice:

1. It applies the row's changes, lets the script compile, waits at the gate, and times a window.
2. It applies them again, profiles a step to prove which graph and kernels ran, checks the backend, and sends `Timed`.

All windows come first, since the profiler leaves launches slower once it has been attached.
"""

import gc
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import mean, median_low, mode
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from attnbench.attention import compat
from attnbench.attention.backend import UnavailableError
from attnbench.attention.check.case import circumstances
from attnbench.attention.intercept.dispatch import Route, forward, traced_graphs
from attnbench.attention.intercept.gradients import in_a_backward_pass
from attnbench.changes import Changes
from attnbench.changes.backend import BackendChange
from attnbench.config.schema import CompileSettings
from attnbench.loop.compile import allow_warm_starts, many_graphs
from attnbench.loop.compile_log import CompileLog
from attnbench.loop.tuning import let_inductor_take, tuning_lock
from attnbench.processes.messages import Began, Profiled, ScriptOrders, Timed, TrialJob
from attnbench.profiling.attention_time import AttentionTimer
from attnbench.profiling.kernels import families
from attnbench.profiling.profile import profile_steps
from attnbench.profiling.trace import Trace, traced
from attnbench.results.record import Compile, Trial
from attnbench.script import channel
from attnbench.script.apart import apart_from_the_script
from attnbench.script.record import FirstStart
from attnbench.script.recording import RecordedScript, Recording
from attnbench.script.steps import StepHooks, failure_in_the_script
from attnbench.script.tokens import TokenCount
from attnbench.source_lines import calling_line
from attnbench.timing.window import clock_of, timed_trial, wait_at_the_gate
from attnbench.user_code import run_file
from attnbench.verify.calls import CallCheck
from attnbench.workloads.base import Work

_REMEMBERED = 100_000  # steps
_ALIKE = 1.2
_ROUTINE = 0.75  # of the steps


@dataclass
class _Step:
    tokens: TokenCount = field(default_factory=TokenCount)
    calls: int = 0  # of attention, without those that are compiled or that checkpointing repeats
    calls_without_gradients: int = 0
    non_training_events: int = 0
    backward_passes: int = 0
    loader_seconds: float = 0.0


class _RunningScript(RecordedScript):
    """The script with one cell's backend. It is the script that makes the steps."""

    def __init__(self, turn: TrialJob, recording: Recording, round: "Round") -> None:
        super().__init__(turn.config, recording, round.recorded_in, round.device, round.ranks)
        self.turn, self.round = turn, round
        self.compiled_ahead: Compile | None = None
        self.planned_bytes = 0
        self.changes = Changes(turn.config)
        backend = self.changes.by_name["backend"]
        assert isinstance(backend, BackendChange)
        self.router, self.label = backend.router, backend.label
        if self.router:
            self.backend = self.router.backend

    def steps_apart(self, steps: int) -> set[int]:
        history = list(self.round.latest)
        self._window = history[-steps:]
        apart = set[int]().union(*self.ranks.gather(_evaluations(self._window, history)))
        if len(apart) == steps:  # the ranks take turns
            return set()
        self._window = [step for place, step in enumerate(self._window) if place not in apart]
        return apart

    def work(self, steps: int) -> Work:
        counts, seconds = [step.tokens for step in self._window], sum(step.loader_seconds for step in self._window)
        if self.config.compile.enabled:  # no call is seen, so only a number that never changes is known
            shapes = {(), *(kind.shape for kind in self.recording.kinds)}
            changing = any(graph.shape not in shapes for graph in traced_graphs if graph.trains)
            passes = sum(step.backward_passes for step in self._window) / max(1, self.recording.backward_passes)
            tokens = None if changing or not self.recording.tokens else round(passes * self.recording.tokens) or None
            return Work(tokens, tokens, data_seconds=seconds)
        if not all(count.known and count.slots for count in counts):
            return Work(None, None, data_seconds=seconds)
        return Work(int(sum(x.real for x in counts)), sum(x.slots for x in counts), data_seconds=seconds)

    def how_the_window_differs(self) -> str | None:
        """Attention is timed on the recorded calls, so its time only holds for steps that make about as many."""
        recorded, made = sum(kind.count for kind in self.recording.kinds), mean(step.calls for step in self._window)
        if self.config.compile.enabled or max(recorded, made) <= _ALIKE * min(recorded, made):
            return None
        return (
            "The timed steps make another number of attention calls than the first, which was recorded and checked. "
            "So attention's time is left out."
        )

    @property
    def last_loss(self) -> Tensor | None:
        return self.round.last_loss

    def weights(self) -> list[Tensor]:
        return self.round.weights

    def optimizers(self) -> list[Optimizer]:
        return list(self.round.optimizers)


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
        self._applied: Changes | None = None
        self.recording = Recording.load(self.recorded_in)
        self.latest: deque[_Step] = deque(maxlen=_REMEMBERED)
        self._current = _Step()
        self._eager_calls = 0
        super().__init__(folder)
        self.passes_a_step = self.recording.backward_passes

    def ends_a_step(self) -> bool:
        # One that joins later, as a discriminator's does, would otherwise make two steps of one.
        idle = self.recording.idle_optimizers
        if sum(self.optimizers.get(each) not in idle for each in set(self.stepped)) < self.recording.optimizers:
            return False
        step, self._current = self._current, _Step()
        step.non_training_events, step.backward_passes = self.non_training_events, self.passes_in_this_step
        step.loader_seconds, self.loader_seconds = self.loader_seconds, 0.0
        self.latest.append(step)
        return True

    def after_backward(self) -> None:
        self._current.tokens.end_pass()

    def on_call(self, route: Route, original: Callable[..., Any], arguments: Any, named: Any) -> Any:
        self._eager_calls += 1
        self._current.calls += not in_a_backward_pass()
        self._current.calls_without_gradients += not torch.is_grad_enabled()
        self._current.tokens.add(route, arguments, named)
        try:
            return forward(route, original, arguments, named)
        except UnavailableError as error:
            self.halt(failure_in_the_script(error.at(calling_line())))

    def steps(self) -> Iterator[None]:
        self._set_up()
        scripts = [_RunningScript(turn, self.recording, self) for turn in self.orders.turns]
        windows: list[tuple[Trial, Compile | None]] = []
        if self.orders.ahead is not None:
            by_id = {script.turn.id: script for script in scripts}
            yield from self._compile_ahead([by_id[name] for name in self.orders.ahead])
        for script in scripts:
            before, held = self._allocated(), sum(other.planned_bytes for other in scripts if other is not script)
            trial, compiled = yield from self._window(script)
            if self.orders.ahead is not None and self._ran_short_of_memory():
                raise RuntimeError("the other starts leave it too little memory to run at full speed")
            if windows and not _alike(trial, windows[0][0]):
                break  # as under a curriculum. In a new start, this backend gets the steps that the first one had
            if trial.memory:  # less what the other backends have planned, which is kept for their proofs
                trial.memory.peak_bytes -= held
                trial.memory.reserved_bytes = None if held else trial.memory.reserved_bytes
            script.planned_bytes += max(0, self._allocated() - before)
            windows.append((trial, compiled))
            if any(self.ranks.gather(_spoils_the_compiler(compiled))):
                break
        del scripts[len(windows) :]
        for script, (trial, compiled) in zip(scripts, windows, strict=True):
            self._switch_to(script)
            yield
            profiled = yield from self._verify_and_profile(script, trial, compiled, first=script is scripts[0])
            self.say(Timed(trial, compiled))
            if profiled:
                self.say(profiled)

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

    def _compile_ahead(self, scripts: list[_RunningScript]) -> Iterator[None]:
        """Other starts do this at the same time. Each finds in the cache what the others have compiled."""
        let_inductor_take(tuning_lock(self.folder.parent), for_good=False)
        for script in scripts if self.recording.compile_mode != "eager" else ():
            before = self._allocated()
            with self._compiling(script) as log:
                for _ in range(script.starting_steps):
                    yield
            script.compiled_ahead, script.planned_bytes = log.summary(), max(0, self._allocated() - before)
            if _spoils_the_compiler(script.compiled_ahead):
                raise RuntimeError("it breaks a graph, or meets the recompile limit")

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0

    def _ran_short_of_memory(self) -> bool:
        return self.device.type == "cuda" and bool(torch.cuda.memory_stats(self.device)["num_alloc_retries"])

    def _switch_to(self, script: _RunningScript) -> None:
        self.say(Began(id=script.turn.id))
        if self._applied:
            self._applied.end_turn()
        self._applied = script.changes
        script.changes.begin_turn()

    def _compiling(self, script: _RunningScript) -> CompileLog:
        self._switch_to(script)
        # Each backend gets the room for graphs that the script has, on top of those that the others have taken.
        taken = max(self._graphs_of_each_function(), default=0)
        compat.set_recompile_limits(*(limit + taken for limit in self._limits))
        return CompileLog(after_a_switch=bool(traced_graphs) and not script.compiled_ahead)

    def _window(self, script: _RunningScript) -> Generator[None, None, tuple[Trial, Compile | None]]:
        log = self._compiling(script)
        gc.collect()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
        clock, turn = clock_of(script), script.turn
        with log:
            for _ in range(script.starting_steps):
                yield
            wait_at_the_gate(script, clock, self.say, channel.receive)
            trial = yield from timed_trial(script, clock, turn.measure, log.timer, lambda: None, turn.round)
        trial.loss = None  # what is differentiated may be scaled, and the steps before it were other backends'
        trial.compile_seconds += script.compiled_ahead.seconds if script.compiled_ahead else 0
        return trial, log.summary(script.compiled_ahead) if script.config.compile.enabled else None

    def _graphs_of_each_function(self) -> Iterator[int]:
        for graph in traced_graphs:
            yield 1 + int(graph.compile_id.rpartition("/")[2].partition("_")[0])

    def _verify_and_profile(
        self, script: _RunningScript, trial: Trial, compiled: Compile | None, *, first: bool
    ) -> Generator[None, None, Profiled | None]:
        turn, profiled, self._eager_calls = script.turn, None, 0
        if turn.profile:
            file = self.folder / turn.trace.name if turn.trace and not self.ranks.index else None
            profiled, trace = yield from profile_steps(script, None, file)
        else:
            trace = yield from traced(self.device, 1)
        self._require_proof(script, trace)
        if trace.graph_launches and compiled:
            compiled.cuda_graphs = True
            trial.memory = trial.memory if first else None  # all backends' CUDA graphs share one pool
        apart_from_the_script(self.device, lambda: self._check_again(script))
        if profiled and (difference := script.how_the_window_differs()):
            profiled = replace(profiled, note=difference)
        elif profiled:
            phases_ms = profiled.profile.phases_ms
            times = apart_from_the_script(self.device, lambda: AttentionTimer(script).measure_within(phases_ms))
            profiled = replace(profiled, profile=profiled.profile.model_copy(update=times))
        self.ranks.gather(None)  # no rank's check has failed
        return profiled

    def _require_proof(self, script: _RunningScript, trace: Trace) -> None:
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

    def _check_again(self, script: _RunningScript) -> None:
        if script.router:
            calls = script.router.calls_planned()
            with circumstances("on a batch that it has just trained on"), many_graphs():
                CallCheck(script, CompileSettings()).check(calls, sharp=script.turn.profile)


def _spoils_the_compiler(compiled: Compile | None) -> bool:
    """Whether the next backend would get this one's graphs.

    Dynamo gives up for good on a function that breaks in a loop or meets its limit, and does not trace again what lies
    between two breaks.
    """
    return bool(compiled and (compiled.breaks or compiled.back_to_eager))


def _alike(first: Trial, second: Trial) -> bool:
    """Whether two windows had batches of about one size, as far as that is known."""
    sizes = [trial.slots / len(trial.step_ms) for trial in (first, second) if trial.slots]
    return not sizes or max(sizes) <= _ALIKE * min(sizes)


def _evaluations(window: list[_Step], history: list[_Step]) -> set[int]:
    """Return the places of the steps that also evaluate or save. What most steps do counts as training."""
    non_training_events = median_low(step.non_training_events for step in window)
    calls = [step.calls_without_gradients for step in history]
    usual = mode(calls)
    # Sampling in each step, or self-conditioning in every other, makes such calls too, and no number is then the rule.
    most_calls = usual if calls.count(usual) >= _ROUTINE * len(calls) else math.inf
    return {
        place
        for place, step in enumerate(window)
        if step.non_training_events > non_training_events or step.calls_without_gradients > most_calls
    }
