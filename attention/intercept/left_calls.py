"""Leaves a call to a script's own attention if the backend refuses it and it is no part of the training.

Evaluation and sampling often make other calls than the training does: in fp32, or with a cache of keys. They may first
come after hours, where no ranking has seen them, and must not end the training then.
"""

from collections.abc import Callable
from typing import Any

import torch

from attnbench.attention.backend import Backend, UnavailableError
from attnbench.attention.problem import Problem


class LeftCalls:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self.tell: Callable[[str], None] = lambda note: None
        self.is_trying = False  # a refusal now only means that the call is left
        self.in_all_graphs = False  # of those that are compiled without gradients from now on

    def attempt(self, redirected: Callable[[], Any], own: Callable[[], Any]) -> Any:
        """Make an eager call that is not trained."""
        self.is_trying = True
        try:
            return redirected()
        except UnavailableError as error:
            self._note(error)
        finally:
            self.is_trying = False
        return own()

    def takes_over(self, backend: Backend, problem: Problem) -> bool:
        """Say whether a call that Dynamo is tracing is left. The trace must then start again, to find that out."""
        if torch.is_grad_enabled() or self.in_all_graphs:  # in the second case, starting again has not helped
            return False
        try:
            backend.require(problem)
        except UnavailableError as error:
            self.in_all_graphs = True
            self._note(error)
            return True
        return False

    def _note(self, error: UnavailableError) -> None:
        why = f"{error.backend} cannot run it: {error.reason}" if error.backend else error.reason
        if (note := f"A call outside the training keeps the script's own attention, since {why}.") not in self.notes:
            self.notes.append(note)
            self.tell(note)
