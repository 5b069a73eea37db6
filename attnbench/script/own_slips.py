"""What is wrong with a script itself, as far as its starts show it."""

from typing import Any

from attnbench.attention import compat
from attnbench.attention.intercept.dispatch import Route
from attnbench.loop.ranks import Ranks
from attnbench.script.packed_passes import PackedPasses
from attnbench.script.recording import OwnSlips, first_tensor
from attnbench.verify.block_lists import ignored_lists
from attnbench.verify.slips import Slips

_CALLS_OF_EVALUATIONS = 500  # in a start; a script may switch modes in every step, and those steps are timed


class SlipsOfTheFirstStart:
    def __init__(self) -> None:
        self._calls, self._passes = Slips(), PackedPasses()

    def add(self, route: Route, arguments: tuple[Any, ...], named: dict[str, Any], backward_passes: int) -> None:
        self._calls.add(route, arguments, named)
        self._passes.add(first_tensor(arguments, named).device, backward_passes)

    def stop_reading_masks(self) -> None:
        """Reading one waits for the device, and the steps from here on are timed."""
        self._calls.reads_masks = self._passes.reads_tensors = False

    def summary(self, ranks: Ranks, compile_mode: str) -> OwnSlips:
        lines = self._calls.lines_that_ignore_block_lists(compiles_kernels=compile_mode not in ("eager", "aot_eager"))
        suspect_calls = self._calls.found()  # before the probe makes calls of its own
        leak, notes = self._passes.probe(ranks)
        return OwnSlips(suspect_calls, leak, ignored_lists(lines), notes)


class SlipsOfARound:
    """A script may evaluate only after its first start has been stopped."""

    def __init__(self) -> None:
        self._calls, self._left = Slips(), _CALLS_OF_EVALUATIONS
        self._calls.reads_masks = False
        self._most_without_gradients = 0

    def add(self, route: Route, arguments: Any, named: Any, other_events: int, without_gradients: int) -> None:
        """The two counts are the step's so far. A usual step is not looked at, since that would be in its time."""
        is_unusual = other_events or without_gradients > self._most_without_gradients
        self._most_without_gradients = max(self._most_without_gradients, without_gradients)
        if is_unusual and self._left:
            self._left -= 1
            with compat.without_dispatch_modes():
                self._calls.add(route, arguments, named)

    def found(self) -> list[str]:
        return self._calls.found()
