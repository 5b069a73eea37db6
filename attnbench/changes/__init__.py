"""What a row does to an unchanged script. A ranking and `exec` apply the same changes with the same code.

A change is one file here with one subclass of `Change`, and a config key whose role names that file. The main process
reads those files too, so each imports torch only inside its methods. `model.py` and `adam.py` hold what they act on.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from importlib import import_module
from typing import Any, ClassVar

from attnbench.attention.catalog import AS_IS
from attnbench.config import roles
from attnbench.config.schema import BACKEND, CellConfig
from attnbench.results.record import Habits

AS_IS_IN_WORDS = "its own attention"


class Change(ABC):
    """`apply` and `undo` are called inside the script's process.

    A ranking calls `apply` between two steps, as the row's turn begins, and `undo` before the next row's. `exec` calls
    it once the first steps have shown the script's model and habits. Only the backend is applied before.
    """

    # Rows with such a change cannot take turns in one process. Each gets its own starts and its own recording,
    # and `apply` is called once, as soon as the script has imported torch.
    needs_own_start: ClassVar[bool] = False

    def __init__(self, config: CellConfig) -> None:
        self.config = config

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    def is_done_by(self, script: Habits) -> bool:
        return False

    def why_not_for(self, script: Habits) -> str | None:
        return None

    def lowers_precision(self) -> bool:
        """Such a change is the user's choice, and no run makes it for them."""
        return False

    def words(self) -> str:
        return self.name

    def setting(self) -> str:
        """As an argument would give it."""
        return " ".join(arguments_for(roles.settings_of_changes(self.config, [self.name])))

    def by_hand(self, script: Habits) -> str | None:
        """The line that makes the same change in the script."""
        return None

    @abstractmethod
    def apply(self) -> None: ...

    def undo(self) -> None:
        """Leave the script as it was before `apply`. A change that needs its own start is never undone."""
        raise NotImplementedError(f"the change {self.name} takes turns with others, so it needs an `undo`")


class Changes:
    """All that one row makes."""

    def __init__(self, config: CellConfig, script: Habits | None = None) -> None:
        """Without those that the `script` makes by itself."""
        self.config, self.swaps_attention = config, config.attention != AS_IS
        named = [_kind(name)(config) for name in roles.changes_in(config)]
        self.done_already = [change for change in named if script and change.is_done_by(script)]
        self.by_name = {change.name: change for change in named if change not in self.done_already}
        refusals = (change.why_not_for(script) for change in self.by_name.values() if script)
        self.refusal = next(filter(None, refusals), None)
        self.settings = roles.settings_of_changes(config, self.by_name)
        self.lowers_precision = any(change.lowers_precision() for change in self.by_name.values())
        self.compiles_the_model = "compile" in self.by_name and config.compile.enabled
        self.wraps_the_model = self.compiles_the_model or "precision" in self.by_name
        self.of_the_start = [change for change in self.by_name.values() if change.needs_own_start]

    @property
    def _of_the_turn(self) -> list[Change]:
        return [change for change in self.by_name.values() if not change.needs_own_start]

    def words_beyond(self, other: "Changes | None" = None) -> list[str]:
        """Name the changes that the other row does not make, or makes otherwise. The backend comes first."""
        theirs = [change.words() for change in other.by_name.values()] if other else [AS_IS_IN_WORDS]
        ours = sorted(self.by_name.values(), key=lambda change: change.name != BACKEND)
        return [change.words() for change in ours if change.words() not in theirs]

    def apply_at_the_start(self) -> None:
        for change in self.of_the_start:
            change.apply()

    def begin_turn(self) -> None:
        for change in self._of_the_turn:
            change.apply()

    def end_turn(self) -> None:
        for change in reversed(self._of_the_turn):
            change.undo()


def arguments_for(settings: dict[str, Any], section: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from arguments_for(value, f"{section}{key}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value)
            yield f"{section}{key}={text}".replace("compile.mode=", "compile=")


def _kind(name: str) -> type[Change]:
    module = import_module(f"{__name__}.{name}")
    return next(kind for kind in Change.__subclasses__() if kind.__module__ == module.__name__)
