"""Finds the attention in code that is not ours: a foreign model's forward pass, or a script's step."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from unittest.mock import patch

from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.written_out import places
from attnbench.attention.problem import Call
from attnbench.workloads.base import Unswapped
from attnbench.workloads.unswapped import UnswappedSearch
from attnbench.workloads.written_out import Search


class Recorder:
    def __init__(self, router: Router) -> None:
        """The router's backend decides how masks are read."""
        self.router, self._search = router, UnswappedSearch({})
        self._reasons: dict[str, str] = {}

    def swap_written_out(self, search: Search) -> bool:
        """Swap what a finished search has proved, and say if there was any. `unswapped` says why the rest stays."""
        places.swap_at(found := search.places())
        self._reasons |= search.reasons()
        return bool(found)

    def calls_in(self, code: Callable[[Router], object]) -> list[Call]:
        """Run some code that attends through the router, and list its calls. None of them is computed."""
        with self.router.recording() as calls:
            code(self.router)
        return calls

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Meanwhile, look for attention that does not come to the router. What was found before is forgotten."""
        with (search := UnswappedSearch(self._reasons)):
            self._search = search
            yield

    def not_watching(self) -> AbstractContextManager[object]:
        """Use this around a real attention call, whose insides would look like attention that is written out."""
        return patch.object(self._search, "paused", True)

    @property
    def unswapped(self) -> list[Unswapped]:
        return self._search.found()
