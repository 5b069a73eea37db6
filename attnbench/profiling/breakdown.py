"""Where the rest of an uncompiled step goes: to which modules, and to which of the user's own lines."""

import math
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from attnbench.attention.intercept.gradients import in_a_backward_pass
from attnbench.config.schema import MeasureSettings
from attnbench.loop import phases
from attnbench.nested import tensors_in
from attnbench.processes.messages import Profiled
from attnbench.source_lines import is_plumbing
from attnbench.workloads.base import Workload

LOSS = "the loss"
_SAMPLE_EVERY, _SECONDS_TO_SAMPLE = 0.001, 0.5
_FEWEST_SECONDS = 0.1  # about a hundred samples; with fewer, a line's share is chance
_MOST_STEPS_BY_MODULE, _LINES = 3, 3
_ATTNBENCH = str(Path(__file__).parents[1]) + "/"
_INSIDE_THE_MODEL = ("_call_impl", "compile_wrapper", "dispatch", "_end_step")  # the last is attnbench's own work


def with_breakdown(
    profiled: Profiled, workload: Workload, step_ms: float, measure: MeasureSettings
) -> Generator[None, None, Profiled]:
    """Make a few more steps, and add the shares of the modules and of the user's lines to the profile."""
    steps = math.ceil(1000 * min(_SECONDS_TO_SAMPLE, measure.seconds) / workload.ranks.highest(step_ms))
    shares = {}
    if parts := parts_of(workload.uncompiled_models()):
        shares["module_shares"] = yield from module_shares(parts, workload.device, min(_MOST_STEPS_BY_MODULE, steps))
    if workload.is_users_code:
        shares["line_shares"] = yield from _line_shares(steps)
    return replace(profiled, profile=profiled.profile.model_copy(update=shares))


def _line_shares(steps: int) -> Generator[None, None, dict[str, float]]:
    with own_lines() as seconds:
        began = time.perf_counter()
        for _ in range(steps):
            yield
        whole = time.perf_counter() - began
    return {line: there / whole for line, there in seconds.most_common(_LINES)} if whole >= _FEWEST_SECONDS else {}


def parts_of(roots: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    """Name a model's children, or those of its repeated blocks. All blocks' like parts share a name."""
    parts: dict[nn.Module, str] = {}

    def add(path: str, module: nn.Module, depth: int) -> None:
        is_a_stack = isinstance(module, nn.ModuleList | nn.ModuleDict) or _repeats(module)
        has_stacks = any(isinstance(x, nn.ModuleList) or _repeats(x) for x in module.modules())
        children = dict(module.named_children()) if depth or has_stacks else {}
        label = re.sub(r"(?<![^.])\d+(?![^.])", "*", path) if path else type(module).__name__
        parts.setdefault(module, f"{label}, outside its submodules" if children else label)
        for name, child in children.items():
            add(f"{path}.{name}".lstrip("."), child, int(is_a_stack))

    for name, root in roots.items():
        add(name, root, 1)
    return parts


def _repeats(module: nn.Module) -> bool:
    kinds = [type(child) for child in module.children() if next(child.children(), None) is not None]
    return isinstance(module, nn.Sequential) and len(set(kinds)) < len(kinds)


def module_shares(
    parts: Mapping[nn.Module, str], device: torch.device, steps: int
) -> Generator[None, None, dict[str, float]]:
    """Give each part's share of the two passes. Other jobs only add time, so its quickest step counts."""
    least = yield from _module_times(parts, device)
    for _ in range(steps - 1):
        least &= yield from _module_times(parts, device)
    return {part: time / least.total() for part, time in least.most_common()}


def _module_times(parts: Mapping[nn.Module, str], device: torch.device) -> Generator[None, None, Counter[str]]:
    """Time one step by part, without the parts inside it."""
    marks: list[tuple[Any, str | None]] = []  # from each on, the time goes to that part
    running: list[str] = []
    owned: set[Any] = set()  # autograd's nodes

    def mark(part: str | None, *_: Any) -> None:
        if device.type == "cuda":
            (event := torch.cuda.Event(enable_timing=True)).record()
        marks.append((event if device.type == "cuda" else time.perf_counter(), part))

    def claim(part: str, value: Any) -> None:
        """The nodes that lead to these tensors, and that have no part yet, are this one's."""
        waiting = [x.grad_fn for x in tensors_in(value) if type(x) is torch.Tensor]
        while waiting:
            if (node := waiting.pop()) is not None and node not in owned and not hasattr(node, "variable"):
                owned.add(node)
                node.register_prehook(partial(mark, part))
                node.register_hook(partial(mark, None))
                waiting += [parent for parent, _ in node.next_functions]

    def enter(module: nn.Module, arguments: Any, named: Any) -> None:
        if _is_an_eager_forward_pass():
            mark(None)
            claim(running[-1] if running else LOSS, (arguments, named))
            running.append(parts[module])
            mark(running[-1])

    def leave(module: nn.Module, arguments: Any, output: Any) -> None:
        if _is_an_eager_forward_pass() and running:
            mark(None)
            claim(running.pop(), output)
            mark(running[-1] if running else None)

    with ExitStack() as hooks:
        for module in parts:
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        hooks.enter_context(phases.listening(lambda phase: mark(LOSS if phase == "backward" else None)))
        yield
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    times: Counter[str] = Counter()
    for (start, part), (end, _) in pairwise(marks):
        if part:
            times[part] += start.elapsed_time(end) if device.type == "cuda" else end - start
    return times


def _is_an_eager_forward_pass() -> bool:
    """A part that the model compiles by itself counts for the module around it."""
    return not torch.compiler.is_compiling() and not in_a_backward_pass()


@contextmanager
def own_lines() -> Iterator[Counter[str]]:
    """Meanwhile, count the seconds that this thread spends at each of the user's lines, ahead of a backward pass.

    The model's time is left out, and so is the loader's.
    """
    seconds: Counter[str] = Counter()
    thread, is_over, phase = threading.get_ident(), threading.Event(), ["forward"]

    def sample() -> None:
        before = time.perf_counter()
        # Each sample counts for the time since the last, which is longer where that thread holds Python's lock.
        while not is_over.wait(_SAMPLE_EVERY):
            line, now = (
                _own_line(sys._current_frames()[thread]) if phase[-1] == "forward" else None,
                time.perf_counter(),
            )
            if line:
                seconds[line] += now - before  # type: ignore[assignment]
            before = now

    (sampler := threading.Thread(target=sample, daemon=True)).start()
    try:
        with phases.listening(phase.append):
            yield seconds
    finally:
        is_over.set()
        sampler.join()


def _own_line(frame: FrameType | None) -> str | None:
    line = None
    while frame:
        if frame.f_code.co_name in _INSIDE_THE_MODEL:
            return None
        file = frame.f_code.co_filename
        if not line and "-packages" not in file and not file.startswith(_ATTNBENCH) and not is_plumbing(file):
            line = f"{Path(file).name}:{frame.f_lineno}"
        frame = frame.f_back
    return line
