"""Ends a script, or its row in a ranking, when it trains an eager call that the backend has refused."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept.dispatch import Route, forward_or_leave
from attnbench.attention.intercept.gradients import when_differentiated
from attnbench.changes.model import MODEL
from attnbench.source_lines import calling_line


def make_the_call(
    route: Route, original: Callable[..., Any], arguments: Any, named: Any, stop: Callable[[UnavailableError], NoReturn]
) -> Any:
    """Many scripts evaluate with gradients on, so only a backward pass shows that a call was trained."""

    def stop_if_trained(error: UnavailableError, output: Tensor) -> None:
        if output.requires_grad and not MODEL.is_evaluating:  # an evaluation may differentiate too, as for an attack
            refusal = error.at(calling_line())
            when_differentiated(output, lambda *_: stop(refusal))

    return forward_or_leave(route, original, arguments, named, stop_if_trained)
