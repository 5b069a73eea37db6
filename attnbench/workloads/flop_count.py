"""Counts the FLOPs of a model that states none, and knows when it cannot."""

from typing import Any

from torch import nn
from torch.utils.flop_counter import flop_registry

from attnbench.attention import Lengths, Pattern
from attnbench.attention.compat import OperatorWatch
from attnbench.attention.flops import score_pairs
from attnbench.attention.intercept.gradients import is_outside_training

WITHOUT_A_BACKWARD_PASS = 1 / 3  # a training step is taken for three forward passes
_HARMLESS_NAMESPACES = ("aten", "prim", "prims", "profiler", "c10d", "_c10d_functional")
_UNCOUNTED = ("grouped_mm", "attention", "rnn", "lstm", "gru")


def has_frozen_layers(module: nn.Module) -> bool:
    """Whether some layers are frozen, so that the backward pass is not twice the forward pass."""
    return any(isinstance(part, nn.Linear) and not part.weight.requires_grad for part in module.modules())


class FlopCount(OperatorWatch):
    """Counts FLOPs. torch's own counter ignores causality, and counts operators that it does not know as zero."""

    def __init__(self, *, trains: bool = True) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trains, self.total = trains, 0.0
        self.unknown: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, packet = func.name(), getattr(func, "overloadpacket", None)
        if name.startswith("aten::_scaled_dot_product"):
            self._count_sdpa(dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | (kwargs or {}))
        elif "grouped_mm" in name and args[0].ndim == 2 and args[1].ndim == 3:
            # Each row of a mixture of experts meets one expert's weights, so this counts the active ones.
            self._add(2 * args[0].numel() * result.shape[-1])
        elif any(word in name for word in _UNCOUNTED) or func.namespace not in _HARMLESS_NAMESPACES:
            self.unknown = f"it calls {name}"
        elif packet in flop_registry:
            self._add(flop_registry[packet](*args, **(kwargs or {}), out_val=result))
        return result

    def _count_sdpa(self, named: dict[str, Any]) -> None:
        q, k, v = named["query"], named["key"], named["value"]
        if q.is_nested or named.get("attn_mask") is not None or named.get("attn_bias") is not None:
            self.unknown = "its attention has a mask"
            return
        lengths = Lengths.fixed(q.shape[0], q.shape[2], k.shape[2])
        pairs = score_pairs(Pattern(causal=named.get("is_causal", False)), lengths)
        self._add(2 * pairs * q.shape[1] * (q.shape[3] + v.shape[3]))

    def _add(self, flops: float) -> None:
        self.total += flops * (WITHOUT_A_BACKWARD_PASS if self.trains and is_outside_training() else 1)
