"""Under a launcher, the first rank checks the cell and then tells the others whether there is anything to train.

They talk through files in the run's folder, which they share. Otherwise the others would wait for half an hour in a
process group that the first never joins.
"""

import os
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Self

from attnbench.errors import InputError
from attnbench.runner.folder import RANKS

_POLL_SECONDS = 0.1
_PATIENCE_SECONDS = 120.0  # for a rank to start, and for a shared disk to show a change


class RollCall:
    """The first rank's side. Unless it has told the others to train, leaving it tells them to end."""

    def __init__(self, run_folder: Path, ranks: int) -> None:
        self.folder, self._waiting = run_folder / RANKS, {str(index) for index in range(1, ranks)}
        self._decision = ""
        self._thread = threading.Thread(target=self._answer, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self._decision = self._decision or "end"
        self._thread.join(0 if kind is KeyboardInterrupt else _PATIENCE_SECONDS)
        with suppress(OSError):
            self.folder.rmdir()

    def start_training(self) -> None:
        self._decision = "train"

    def _answer(self) -> None:
        answered: set[Path] = set()
        while self._waiting:
            for question in self.folder.glob("*.question"):
                with suppress(FileNotFoundError):
                    if not self._decision:
                        os.utime(question)  # a sign of life
                    elif question not in answered:
                        question.with_suffix(".partial").write_text(self._decision)
                        question.with_suffix(".partial").replace(question.with_suffix(".answer"))
                        answered.add(question)
            # Only a live rank takes its question back. One that was killed in an earlier launch does not.
            self._waiting -= {question.name.partition("-")[0] for question in answered if not question.exists()}
            time.sleep(_POLL_SECONDS)
        for left_over in self.folder.glob("*"):
            left_over.unlink(missing_ok=True)


def is_told_to_train(run_folder: Path, index: int) -> bool:
    """Another rank's side. It waits for as long as the first one shows signs of life."""
    question = run_folder / RANKS / f"{index}-{uuid.uuid4().hex}.question"
    try:
        question.parent.mkdir(parents=True, exist_ok=True)
        question.touch()
    except OSError as error:
        raise InputError(f"cannot write to {run_folder}: {error.strerror}") from None
    touched, since = question.stat().st_mtime_ns, time.monotonic()
    try:
        while not question.with_suffix(".answer").exists():
            if (now := question.stat().st_mtime_ns) != touched:
                touched, since = now, time.monotonic()
            if time.monotonic() - since > _PATIENCE_SECONDS:
                raise InputError(f"rank {index} hears nothing from rank 0. Do all nodes share {run_folder}?")
            time.sleep(_POLL_SECONDS)
        return question.with_suffix(".answer").read_text() == "train"
    finally:
        question.unlink(missing_ok=True)
