"""One attention computation as a model poses it: all that refusal, the check and the FLOP count need."""

from dataclasses import dataclass

import torch

from attnbench.attention.lengths import Batching
from attnbench.attention.pattern import Pattern

# What a problem can ask for beyond plain, full softmax attention.
FEATURES = {
    "causal": "causal attention",
    "window": "sliding windows",
    "padded": "padded batches",
    "packed": "packed documents",
    "bias": "a trained bias",
    "mask": "arbitrary masks",
    "neighborhood": "neighborhoods",
    "linear": "linear attention",
    "dropout": "dropout",
    "gqa": "grouped KV heads",
    "cross": "unequal query and key lengths",
    "padded_keys": "padded keys of another sequence",
}


@dataclass(frozen=True)
class Problem:
    pattern: Pattern
    heads: int
    kv_heads: int
    qk_dim: int
    v_dim: int
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (immutable)
    batching: Batching = "fixed"
    cross: bool = False
    backward: bool = True
    compiled: bool = False
    padded_keys: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} query heads cannot be grouped over {self.kv_heads} KV heads")
        if self.padded_keys and (self.pattern.causal or self.pattern.window):
            raise ValueError("with padded keys of another sequence, each query sees them all")

    @property
    def scale(self) -> float:
        return self.pattern.scale or self.qk_dim**-0.5

    @property
    def half(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16)

    @property
    def features(self) -> frozenset[str]:
        pattern = self.pattern
        asked = {
            "causal": pattern.causal,
            "window": pattern.window,
            "padded": self.batching == "padded",
            "packed": self.batching == "packed",
            "bias": pattern.bias and pattern.bias != "constant",
            "mask": pattern.masked or pattern.bias == "constant",
            "neighborhood": pattern.neighborhood,
            "linear": pattern.score == "linear",
            "dropout": pattern.dropout,
            "gqa": self.heads != self.kv_heads,
            "cross": self.cross and not self.padded_keys,
            "padded_keys": self.padded_keys,
        }
        return frozenset(name for name, value in asked.items() if value)
