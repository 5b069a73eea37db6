"""The steps that every row is timed on, where the rows cannot take turns in one start.

That is so if batches grow or shrink as the training goes on, if their shapes change and cannot be seen, or if the
training is too short. Each row then gets a start of its own, and is timed on the steps with the same numbers.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from attnbench.atomic import replacing
from attnbench.script.same_work import have_size
from attnbench.script.timed_steps import Step

_FILE_NAME = "same-steps.json"
_FIRST = 4  # the first step runs uncompiled, and the next two compile
_AFTER_THE_WINDOW = 3  # a step to compare with `as_is` on, and two that prove what ran
FEWEST_STEPS = _FIRST + _AFTER_THE_WINDOW


@dataclass(frozen=True)
class SameSteps:
    numbers: list[int]
    mean_size: float | None  # of their batches, once a row has had them

    @classmethod
    def of_a_short_training(cls, steps: int, at_most: int) -> Self:
        return cls(list(range(_FIRST, steps - _AFTER_THE_WINDOW + 1))[-at_most:], None)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """`folder` is the one that all starts of the command share."""
        file = folder / _FILE_NAME
        return cls(**json.loads(file.read_bytes())) if file.exists() else None

    def differ_from(self, steps: Sequence[Step]) -> bool:
        """An unseeded script gives each start other batches."""
        return self.mean_size is not None and not have_size(steps, self.mean_size)

    def save(self, folder: Path) -> None:
        with replacing(folder / _FILE_NAME) as stream:
            stream.write(json.dumps(asdict(self)).encode())

    @staticmethod
    def forget(folder: Path) -> None:
        (folder / _FILE_NAME).unlink(missing_ok=True)
