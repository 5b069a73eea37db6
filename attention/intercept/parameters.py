"""Reads a call by the signature of the function that is installed, since releases order their parameters differently.

The fifth argument of `na2d` is the dilation in NATTEN 0.17, and the stride from 0.20 on. By its name it is either.
"""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from attnbench.attention.backend import UnavailableError


@dataclass(frozen=True)
class Parameters:
    library: str
    by_position: tuple[str, ...]
    defaults: dict[str, Any]

    @classmethod
    def of(cls, library: str, function: Callable[..., Any]) -> Self:
        listed = inspect.signature(function).parameters.values()
        by_position = tuple(x.name for x in listed if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD))
        return cls(library, by_position, {x.name: x.default for x in listed if x.default is not x.empty})

    def read(
        self, arguments: tuple[Any, ...], named: dict[str, Any], known: Collection[str], tuning: Collection[str]
    ) -> dict[str, Any]:
        """Return the `known` arguments by name. Any other that is set is refused, unless it only tunes the kernel."""
        if len(arguments) > len(self.by_position):
            raise refusal(self.library, f"unnamed arguments after its first {len(self.by_position)}")
        given = {**self.defaults, **{self.by_position[place]: x for place, x in enumerate(arguments)}, **named}
        others = [name for name in given if name not in known and name not in tuning]
        if lost := [name for name in others if _is_set(given[name], self.defaults.get(name))]:
            raise refusal(self.library, ", ".join(lost))
        return {name: x for name, x in given.items() if name in known}


def refusal(library: str, what: str) -> UnavailableError:
    return UnavailableError("unsupported", f"the model calls {library} with {what}, which no backend is given")


def _is_set(value: Any, default: Any) -> bool:
    # Callers switch an option off with None, False or 0 alike.
    return isinstance(value, Tensor) or ((bool(value) or bool(default)) and value != default)
