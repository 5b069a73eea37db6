"""What a row does to an unchanged script. A ranking and `exec` apply the same changes with the same code.

A change is one file here with one subclass of `Change`, and a config key whose role names that file. The main process
reads these files too, so each imports torch only inside its methods.
"""

from abc import ABC, abstractmethod
from importlib import import_module
from typing import ClassVar

from attnbench.config import roles
from attnbench.config.schema import CellConfig


class Change(ABC):
    """Its methods are called inside the script's process.

    A ranking calls `apply` between two steps, as the row's turn begins, and `undo` before the next row's. `exec` calls
    `apply` once the script has imported torch, and again after its first step, since its own set-up may have undone it.
    """

    # Rows with such a change cannot take turns in one process. Each gets its own starts and its own recording,
    # and `apply` is called once, as soon as the script has imported torch.
    needs_own_start: ClassVar[bool] = False

    def __init__(self, config: CellConfig) -> None:
        self.config = config

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @abstractmethod
    def apply(self) -> None: ...

    def undo(self) -> None:
        """Leave the script as it was before `apply`. A change that needs its own start is never undone."""
        raise NotImplementedError(f"the change {self.name} takes turns with others, so it needs an `undo`")


class Changes:
    """All that one row makes."""

    def __init__(self, config: CellConfig) -> None:
        self.by_name = {name: _kind(name)(config) for name in roles.changes_in(config)}
        self.of_the_start = [change for change in self.by_name.values() if change.needs_own_start]
        self._of_the_turn = [change for change in self.by_name.values() if not change.needs_own_start]

    def apply_at_the_start(self) -> None:
        for change in self.of_the_start:
            change.apply()

    def begin_turn(self) -> None:
        for change in self._of_the_turn:
            change.apply()

    def end_turn(self) -> None:
        for change in reversed(self._of_the_turn):
            change.undo()


def _kind(name: str) -> type[Change]:
    module = import_module(f"{__name__}.{name}")
    return next(kind for kind in Change.__subclasses__() if kind.__module__ == module.__name__)
