"""Times the parts of an uncompiled model, in both passes."""

import operator
import re
import time
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from attnbench.attention.intercept.gradients import in_a_backward_pass
from attnbench.loop import phases
from attnbench.nested import tensors_in

LOSS = "the loss"
REST = "the rest of "  # a module whose children are parts of their own


def parts_of(roots: Mapping[str, nn.Module]) -> dict[nn.Module, str]:
    """Name a model's children, or those of its repeated blocks. All blocks' like parts share a name."""
    parts: dict[nn.Module, str] = {}

    def add(path: str, module: nn.Module, depth: int) -> None:
        is_a_stack = isinstance(module, nn.ModuleList | nn.ModuleDict) or _repeats(module)
        has_stacks = any(isinstance(x, nn.ModuleList) or _repeats(x) for x in module.modules())
        children = dict(module.named_children()) if depth or has_stacks else {}
        label = re.sub(r"(?<![^.])\d+(?![^.])", "*", path) if path else type(module).__name__
        parts.setdefault(module, REST + label if children else label)
        for name, child in children.items():
            add(f"{path}.{name}".lstrip("."), child, int(is_a_stack))

    for name, root in roots.items():
        add(name, root, 1)
    return parts


def _repeats(module: nn.Module) -> bool:
    kinds = [type(child) for child in module.children() if next(child.children(), None) is not None]
    return isinstance(module, nn.Sequential) and len(set(kinds)) < len(kinds)


def module_shares(steps: Sequence[Counter[str]]) -> dict[str, float]:
    """Give each part's share of the two passes. Other jobs only add time, so its quickest step counts."""
    least = reduce(operator.and_, steps)
    return {part: time / least.total() for part, time in least.most_common()}


def module_times(parts: Mapping[nn.Module, str], device: torch.device) -> Generator[None, None, Counter[str]]:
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
