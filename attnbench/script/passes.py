"""Tells which of a step's attention calls begin a forward pass, since only those bring new tokens.

A retriever encodes queries and passages, and DPO two answers, before one backward pass. A later layer's call depends on
an earlier call's output, and so begins no pass. Nor does a second branch of one layer, which is known by its caller.
"""

from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from attnbench.attention.intercept.gradients import nodes_behind
from attnbench.source_lines import frames


class PassFinder:
    """It follows the trained calls before one backward pass. It is too slow for a step that is timed."""

    def __init__(self) -> None:
        self.beginnings: list[int] = []  # the places of those calls among the trained ones
        self._is_sure = True
        self._outputs: set[Any] = set()  # their nodes in autograd's graph
        self._callers: list[list[FrameType]] = []  # of each beginning: its modules' `forward`, the innermost first

    def add(self, inputs: Any, output: Tensor) -> None:
        if not self._depends_on_an_output(inputs):
            callers = [x for x in frames() if x.f_code.co_name == "forward" and isinstance(_module(x), nn.Module)]
            self._is_sure &= not self._outputs or bool(callers)
            if not self._outputs or (callers and not any(_is_a_branch(callers, other) for other in self._callers)):
                self.beginnings.append(len(self._outputs))
                self._callers.append(callers)
        self._outputs.add(output.grad_fn)

    def summary(self) -> tuple[list[int], int]:
        """Give the beginnings and the number of calls. If passes cannot be told, no step has that number."""
        return (self.beginnings, len(self._outputs)) if self._is_sure else ([-1], -1)

    def _depends_on_an_output(self, inputs: Any) -> bool:
        nodes = nodes_behind(*(x for x in tree_leaves(inputs) if isinstance(x, Tensor)))
        return bool(self._outputs) and any(node in self._outputs for node in nodes)


def _module(frame: FrameType) -> object:
    return frame.f_locals.get("self")


def _is_a_branch(callers: list[FrameType], earlier: list[FrameType]) -> bool:
    """Two calls under one outermost `forward` see the same tokens, unless one module has been run a second time."""
    is_run_again = bool(earlier) and callers[0] is not earlier[0] and _module(callers[0]) is _module(earlier[0])
    return bool(earlier) and callers[-1] is earlier[-1] and not is_run_again
