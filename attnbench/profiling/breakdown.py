"""Says where the rest of a step goes, from a few more steps after the profile.

| steps | what they show |
|---|---|
| up to three, with hooks | each module's share of the two passes |
| half a second's, sampled | the share of each of the user's lines |
| one, traced | how often those lines run, and how many labels the loss ignores |
| six, if anomaly detection is on | what that costs |
"""

import math
import time
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import compress
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from attnbench.attention.compat import inside_torch_func
from attnbench.config.schema import MeasureSettings
from attnbench.loop import phases
from attnbench.profiling.lines import WAITING, Sample, runs_by_line, sampling, seconds_by_line
from attnbench.profiling.modules import LOSS, REST, module_shares, module_times, parts_of
from attnbench.profiling.trace import synchronize
from attnbench.profiling.usual_steps import until_usual
from attnbench.results.record import IgnoredLabels, Phase, Profile, PythonLoop
from attnbench.source_lines import calling_line
from attnbench.workloads.base import Workload

_SECONDS_TO_SAMPLE = 0.5
_FEWEST_SECONDS = 0.1  # about a hundred samples; with fewer, a line's share is chance
_WORTH_SAMPLING = 0.2  # of a step
_FEW_STEPS, _LINES = 3, 3
# A line that runs so often in a pass, and so briefly, is bound by Python and not by its arithmetic.
_RUNS_OF_A_LOOP, _SECONDS_OF_A_RUN = 500, 2e-4


def add_breakdown(profile: Profile, workload: Workload, step_ms: float, measure: MeasureSettings) -> Iterator[None]:
    steps = math.ceil(1000 * min(_SECONDS_TO_SAMPLE, measure.seconds) / workload.ranks.highest(step_ms))
    parts = parts_of(workload.uncompiled_models())
    if parts:
        times = yield from until_usual(workload, lambda: module_times(parts, workload.device))
        while len(times) < min(_FEW_STEPS, steps):
            times.append((yield from module_times(parts, workload.device)))
        profile.module_shares = module_shares(times)
    if workload.is_users_code:
        yield from _look_at_the_users_code(profile, workload, parts, steps)


def _look_at_the_users_code(
    profile: Profile, workload: Workload, parts: Mapping[nn.Module, str], steps: int
) -> Iterator[None]:
    checked_passes = list[bool]()  # for each backward pass, whether anomaly detection was on

    def note_a_pass(phase: Phase) -> None:
        if phase == "backward":
            checked_passes.append(torch.is_anomaly_enabled())

    with phases.listening(note_a_pass):
        samples, usual_steps = yield from _sample_usual_steps(workload, steps)
    if not usual_steps:  # as where the only one had a new shape
        samples, usual_steps = (yield from until_usual(workload, lambda: _sample_usual_steps(workload, 1)))[-1]
    whole = sum(usual_steps)
    seconds = seconds_by_line(samples if whole >= _FEWEST_SECONDS else [])
    profile.line_shares = {line: there / whole for line, there in seconds["outside the model"].most_common(_LINES)}
    profile.loaders_line = _heaviest_in_the_loader(workload, seconds["loader"], whole)
    if parts:
        with runs_by_line() as runs, _ignored_labels(parts) as ignored, _without_recompiling(workload):
            yield
        profile.ignored_labels = max(ignored, key=lambda each: each.labels, default=None)
        shares = {line: there / whole for line, there in seconds["model"].most_common()}
        profile.python_loop = _loop_among(shares, runs, fmean(usual_steps or [0]), max(1, len(checked_passes) / steps))
    if any(workload.ranks.gather(any(checked_passes))):
        profile.anomaly_share = yield from _share_of_anomaly_detection(workload.device)


def _without_recompiling(workload: Workload) -> AbstractContextManager[Any]:
    """A script may compile its loss. A graph for our `cross_entropy` would count towards its limit."""
    return torch.compiler.set_stance("eager_on_recompile") if workload.config.script else nullcontext()


def _sample_usual_steps(workload: Workload, steps: int) -> Generator[None, None, tuple[list[Sample], list[float]]]:
    """Make so many steps. Give the samples of those that were like the timed ones, and the seconds of each.

    What a script does at an epoch's end is in no row's speed, so it is no share of a step either.
    """
    made: list[tuple[list[Sample], float]] = []
    with sampling() as samples:
        for _ in range(steps):
            first, began = len(samples), time.perf_counter()
            yield
            made.append((samples[first:], time.perf_counter() - began))
    usual = list(compress(made, workload.which_steps_were_usual(steps)))
    return [sample for own, _ in usual for sample in own], [seconds for _, seconds in usual]


def _heaviest_in_the_loader(workload: Workload, seconds: Counter[str], whole: float) -> str | None:
    """Name the line that has most of the loader's time. Workers cannot be sampled, so their work is repeated here."""
    if seconds[WAITING] > _WORTH_SAMPLING * whole:
        with sampling(phase="data") as samples:
            workload.load_samples_here(_SECONDS_TO_SAMPLE)
        seconds = seconds_by_line(samples)["loader"]
    heaviest = seconds.most_common(1)
    return next((line for line, there in heaviest if line != WAITING and there > seconds.total() / 2), None)


def _loop_among(shares: dict[str, float], runs: Counter[str], step_seconds: float, passes: float) -> PythonLoop | None:
    """Give the heaviest line of the model's loops, with the share of them all."""
    often = [line for line in shares if runs[line] >= _RUNS_OF_A_LOOP * passes]
    brief = [line for line in often if shares[line] * step_seconds / runs[line] < _SECONDS_OF_A_RUN]
    return PythonLoop(where=brief[0], share=sum(shares[line] for line in brief), runs=runs[brief[0]]) if brief else None


@contextmanager
def _ignored_labels(parts: Mapping[nn.Module, str]) -> Iterator[list[IgnoredLabels]]:
    """Meanwhile, note each cross-entropy. The part that ran last before it is taken to have made its logits."""
    found, latest, cross_entropy = list[IgnoredLabels](), [LOSS], functional.cross_entropy

    def noting(input: Tensor, target: Tensor, *arguments: Any, **named: Any) -> Tensor:
        is_readable = not torch.compiler.is_compiling() and not inside_torch_func() and type(target) is Tensor
        if is_readable and input.requires_grad and not target.is_floating_point():
            ignored = arguments[2] if len(arguments) > 2 else named.get("ignore_index", -100)
            share = float((target == ignored).float().mean().nan_to_num())
            names = list(dict.fromkeys([latest[-1], LOSS]))
            found.append(IgnoredLabels(where=calling_line(), labels=target.numel(), share=share, parts=names))
        return cross_entropy(input, target, *arguments, **named)

    def note_the_part(module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling() and not parts[module].startswith(REST):
            latest.append(parts[module])

    with ExitStack() as hooks, patch.object(functional, "cross_entropy", noting):
        for module in parts:
            hooks.enter_context(module.register_forward_hook(note_the_part))
        yield found


def _share_of_anomaly_detection(device: torch.device) -> Generator[None, None, float]:
    with_it = yield from _quickest_step(device)
    before = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
    torch.set_anomaly_enabled(False)
    with patch.object(torch, "set_anomaly_enabled", lambda *_: None):  # the script may switch it on in each step
        without_it = yield from _quickest_step(device)
    torch.set_anomaly_enabled(*before)
    return max(0.0, 1 - without_it / with_it)


def _quickest_step(device: torch.device) -> Generator[None, None, float]:
    seconds = []
    for _ in range(_FEW_STEPS):
        synchronize(device)
        began = time.perf_counter()
        yield
        synchronize(device)
        seconds.append(time.perf_counter() - began)
    return min(seconds)
