"""Leaves a call to a script's own attention if the backend refuses it and it is no part of the training.

Evaluation and sampling often make other calls than the training does: in fp32, or with a cache of keys. They may first
come after hours, where no ranking has seen them, and must not end the training then.

An eager call is tried. One that Dynamo is tracing marks its graph, whose trace then starts again and finds the mark.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnbench.attention import compat
from attnbench.attention.backend import Backend, UnavailableError
from attnbench.attention.compat import comptime
from attnbench.attention.intercept.gradients import is_outside_training
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import Problem

WhenLeft = Callable[[UnavailableError, Tensor], None]  # it gets the refusal, and the output of the own attention
_MARK = "attnbench_leaves_calls"


class LeftCalls:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.is_trying = False  # a refusal now only means that the call is left

    def attempt(self, redirected: Callable[[], Any], own: Callable[[], Any], when_left: WhenLeft) -> Any:
        """Make an eager call."""
        self.is_trying = True
        try:
            return redirected()
        except UnavailableError as error:
            self._note(error)
            refusal = error.with_traceback(None)  # whose frames would keep the call's tensors
        finally:
            self.is_trying = False
        result = own()
        when_left(refusal, result if isinstance(result, Tensor) else result[0])
        return result

    def marks_the_graph(self, context: Any, backend: Backend, problem: Problem) -> bool:
        """Called in a `comptime` callback. A graph that has the mark already begins too late to leave the call."""
        if not is_outside_training() or problem.pattern.dropout or _MARK in compat.kept_between_restarts(context):
            return False
        try:
            backend.require(problem)
        except UnavailableError as error:
            compat.allow_another_path(context)
            compat.kept_between_restarts(context)[_MARK] = True
            self._note(error)
            return True
        return False

    def _note(self, error: UnavailableError) -> None:
        why = f"{error.backend} cannot run it: {error.reason}" if error.backend else error.reason
        note = f"A call that is not trained keeps the script's own attention, since {why}."
        if note not in self.notes:
            self.notes.append(note)


def may_be_left_in_a_graph(pattern: Pattern) -> bool:
    """Gradients are also off in the first pass of reentrant checkpointing, which may later run this very graph.

    Its second pass would then draw other dropout, so a call with dropout is never left.
    """
    if not torch.compiler.is_compiling() or torch.is_grad_enabled() or pattern.dropout:
        return False
    answer = False
    comptime(_set_whether_outside_training)
    return answer


def graph_is_marked() -> bool:
    answer = False
    comptime(_set_whether_marked)
    return answer


def _set_whether_outside_training(context: Any) -> None:
    compat.set_local(context, "answer", is_outside_training())


def _set_whether_marked(context: Any) -> None:
    compat.set_local(context, "answer", is_outside_training() and _MARK in compat.kept_between_restarts(context))
