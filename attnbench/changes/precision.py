"""Runs the script's model under autocast to bf16. Its weights stay in fp32, and so does what the script gets back."""

from collections.abc import Callable
from functools import partial
from typing import Any

from attnbench.changes import Change
from attnbench.results.record import Habits


class PrecisionChange(Change):
    def is_done_by(self, script: Habits) -> bool:
        return self.config.precision == script.precision

    def why_not_for(self, script: Habits) -> str | None:
        if script.precision != "32-true":
            return f"the script trains in {script.precision}, and only fp32 can be changed. Use its own arguments"
        return script.why_no_model

    def lowers_precision(self) -> bool:
        return self.config.precision != "32-true"

    def words(self) -> str:
        return "bf16" if self.lowers_precision() else "fp32"

    def by_hand(self, script: Habits) -> str:
        return "with torch.autocast(device.type, torch.bfloat16): output = model(batch)  # then output.float()"

    def apply(self) -> None:
        import torch

        from attnbench.changes.model import MODEL

        for root in MODEL.roots:
            root.around, root.dtype_that_is_cast = partial(_in_bf16, root.device.type), torch.bfloat16

    def undo(self) -> None:
        from attnbench.changes.model import MODEL

        for root in MODEL.roots:
            root.around = root.dtype_that_is_cast = None


def _in_bf16(device: str, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    import torch

    from attnbench.nested import map_tensors

    with torch.autocast(device, torch.bfloat16):
        output = function(*arguments, **named)
    return map_tensors(lambda x: x.float() if x.dtype == torch.bfloat16 else x, output)
