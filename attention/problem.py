"""One attention computation as a model poses it: all that refusal, the check and the FLOP count need."""

from collections.abc import Set
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from attnbench.attention.catalog import DEFAULT, FEATURES
from attnbench.attention.lengths import Batching, Lengths
from attnbench.attention.pattern import Pattern

_MOST_HEADS = 128  # DeepSeek-V3 has that many


def seems_swapped(heads: int, tokens: int) -> bool:
    """Whether a call's sizes suggest that q, k and v came in another library's layout."""
    return tokens <= _MOST_HEADS < heads


def with_implied(features: Set[str]) -> frozenset[str]:
    """Any mask can come as a tensor, and chunks can come as a mask_mod."""
    if "mask" in features:
        features = {*features, "mask_mod"}
    return frozenset({*features, "chunk"} if "mask_mod" in features else features)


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
        if (self.cross or self.padded_keys) and (self.pattern.alibi or self.pattern.sees(0, 0) is not None):
            raise ValueError("ALiBi, a prefix and chunks need the queries and the keys to be one sequence")

    def without_numbers(self) -> "Problem":
        return replace(self, pattern=self.pattern.without_numbers())

    @property
    def kind(self) -> str:
        """Its features in one name, as a mix of backends takes it."""
        return "+".join(name for name in FEATURES if name in self.features) or DEFAULT

    @property
    def scale(self) -> float:
        return self.pattern.scale or self.qk_dim**-0.5

    @property
    def half(self) -> bool:
        return self.dtype in (torch.float16, torch.bfloat16)

    @property
    def needs_mask(self) -> bool:
        """Whether a kernel that knows nothing of documents needs more than a causal flag."""
        visible_padding = self.batching == "padded" and not self.pattern.hides_padding
        return self.pattern.needs_mask or self.batching == "packed" or self.padded_keys or visible_padding

    @property
    def gradients_cancel(self) -> bool:
        """Whether a row of dq or dk can be far smaller than the two terms whose difference it is.

        They are the numerator's part less the normaliser's, and with one key those are equal. Softmax's are then small
        beside a typical row, unless few queries share many keys.
        """
        return self.pattern.score == "linear" or self.padded_keys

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
            "softcap": pattern.softcap,
            "sinks": pattern.sinks,
            "alibi": pattern.alibi,
            "chunk": pattern.chunk,
            "mask_mod": replace(pattern, chunk=None).has_mask_mod,
            "score_mod": pattern.score_mod,
        }
        return frozenset(name for name, value in asked.items() if value)


Strides = tuple[tuple[int, ...], ...]
# What tells a call where its sequences end: a plan that the model made for all its layers, the tensors' shapes, the
# batch's lengths on the host, a tensor of bounds on the device, or a mask tensor that was recognised.
Bounds = Literal["plan", "rows", "documents", "cu_seqlens", "mask"]


@dataclass(frozen=True)
class Use:
    """How a training uses a call, beyond its strides. A kernel can be right in the plain case, and wrong in this."""

    offsets: tuple[int, ...] = field(default=(0, 0, 0), compare=False)  # of q, k and v in their storage
    trained: tuple[bool, ...] = (True, True, True)  # which of them need a gradient
    gradient_strides: tuple[int, ...] | None = None  # of the output's, where that is not contiguous
    repeated: bool = False  # a second backward pass goes through it

    @classmethod
    def of(cls, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> "Use":
        """Reentrant checkpointing first makes a trained call with no gradients at all, so then all three count."""
        trained = (q.requires_grad, k.requires_grad, v.requires_grad)
        offsets = (q.storage_offset(), k.storage_offset(), v.storage_offset())
        return cls(tuple(map(int, offsets)), trained if any(trained) else cls.trained)

    def after(self, gradient: torch.Tensor, earlier_passes: int) -> "Use":
        """Add what a backward pass shows."""
        strides = self.gradient_strides if gradient.is_contiguous() else gradient.stride()
        return replace(self, gradient_strides=strides, repeated=earlier_passes > 0)

    def in_another_order(self) -> "Use":
        """Tokens that are put into another order lose their layout."""
        return Use(trained=self.trained, repeated=self.repeated)


@dataclass(frozen=True)
class Call:
    """Attention as a workload calls it: enough to repeat the call without the workload."""

    problem: Problem
    lengths: Lengths
    strides: Strides = ()  # of q, k and v; empty where they are contiguous
    count: float = 1  # in one forward pass; the mean, where passes differ
    bounds: Bounds = "plan"
    packed: bool = False  # q, k and v come as one tensor
    frozen: bool = False  # no gradient passes through it, although the model trains
    twice: bool = False  # its gradients are differentiated too
    use: Use = Use()
    visible_share: float | None = field(default=None, compare=False)  # of the pairs in its mask tensor
    unfused_because: tuple[str, ...] = field(default=(), compare=False)  # as a model wrote it, and no longer here
    slow_as_written: tuple[str, ...] = field(default=(), compare=False)

    @property
    def shares_plan(self) -> bool:
        """Whether the order is entered and the operands are bound once a forward pass, and not in every call."""
        return self.bounds == "plan"
