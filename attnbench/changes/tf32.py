"""Lets the script's fp32 matmuls use TF32, or keeps them from it."""

from attnbench.changes import Change
from attnbench.results.record import Habits


class Tf32Change(Change):
    def is_done_by(self, script: Habits) -> bool:
        return self.config.train.tf32 == script.tf32

    def why_not_for(self, script: Habits) -> str | None:
        return None if script.device == "cuda" else "TF32 needs a GPU, and the script trains on CPU"

    def lowers_precision(self) -> bool:
        return self.config.train.tf32

    def words(self) -> str:
        return "TF32" if self.config.train.tf32 else "no TF32"

    def by_hand(self, script: Habits) -> str:
        return f'torch.set_float32_matmul_precision("{self._setting}")'

    @property
    def _setting(self) -> str:
        return "high" if self.config.train.tf32 else "highest"

    def apply(self) -> None:
        import torch

        torch.set_float32_matmul_precision(self._setting)

    def undo(self) -> None:
        import torch

        # A script that had the row's setting would not have got this change.
        torch.set_float32_matmul_precision("highest" if self.config.train.tf32 else "high")
