"""Has torch's Adam and AdamW make their updates with the fused kernel, or without it."""

from attnbench.changes import Change
from attnbench.results.record import Habits


class OptimizerChange(Change):
    def is_done_by(self, script: Habits) -> bool:
        return self.config.train.fused_optimizer == script.fused_optimizer

    def why_not_for(self, script: Habits) -> str | None:
        return "the script's optimizer is not torch's Adam or AdamW" if script.fused_optimizer is None else None

    def words(self) -> str:
        return "fused Adam" if self.config.train.fused_optimizer else "unfused Adam"

    def by_hand(self, script: Habits) -> str:
        return f"optimizer = torch.optim.AdamW(..., fused={self.config.train.fused_optimizer})  # or Adam, as it is now"

    def apply(self) -> None:
        from attnbench.changes.adam import ADAM

        ADAM.redirect(fused=self.config.train.fused_optimizer)

    def undo(self) -> None:
        from attnbench.changes.adam import ADAM

        ADAM.restore()
