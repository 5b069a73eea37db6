"""The function that attention computes. Static, hashable and free of torch."""

import math
import operator
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import reduce
from typing import Any, Literal


class PatternError(ValueError):
    """A value that a pattern cannot have. `field` names the one that is best changed."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Neighborhood:
    """Each token of a 1D to 3D grid, in raster order, sees a window around itself, as NATTEN defines it.

    Every field has one entry an axis. A window at the border shifts inward and keeps its size.
    """

    grid: tuple[int, ...]
    kernel: tuple[int, ...]
    dilation: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    causal: tuple[bool, ...] = ()

    def __post_init__(self) -> None:
        axes = len(self.grid)
        if not 1 <= axes <= 3:
            raise PatternError("grid", f"a neighborhood has 1 to 3 axes, not {axes}")
        for name, default in (("grid", 0), ("kernel", 0), ("dilation", 1), ("stride", 1), ("causal", False)):
            values = tuple(getattr(self, name)) or (default,) * axes
            if len(values) != axes:
                raise PatternError(name, f"{name} has {len(values)} entries, but the grid has {axes} axes")
            object.__setattr__(self, name, values)
        for axis, (size, kernel, dilation, stride, _) in enumerate(self.axes):
            if min(kernel, dilation, stride) < 1:
                raise PatternError("kernel", f"kernel, dilation and stride must be at least 1 on axis {axis}")
            if stride > kernel:
                raise PatternError("stride", f"stride {stride} is larger than kernel {kernel} on axis {axis}")
            if kernel * dilation > size:
                message = f"kernel {kernel} × dilation {dilation} exceeds the {size} tokens of axis {axis}"
                raise PatternError("kernel", message)

    @property
    def axes(self) -> list[tuple[int, int, int, int, bool]]:
        """Size, kernel, dilation, stride and causality of each axis."""
        return list(zip(self.grid, self.kernel, self.dilation, self.stride, self.causal, strict=True))

    @property
    def tokens(self) -> int:
        return math.prod(self.grid)


@dataclass(frozen=True)
class Buckets:
    """T5's rule from a distance to a row of a learned [count, heads] table: exact when near, logarithmic when far."""

    count: int = 32
    max_distance: int = 128

    def __post_init__(self) -> None:
        if self.count < 4 or self.count % 2 or self.max_distance <= self.count // 4:
            message = "the bucket count must be even and at least 4, and max_distance above a quarter of it"
            raise PatternError("buckets", message)

    @property
    def reach(self) -> int:
        """The distance from which on the bucket no longer changes."""
        last = self.of(self.max_distance)
        return bisect_left(range(1, self.max_distance), last, key=self.of) + 1

    def of(self, distance: int) -> int:
        """The bucket of `key - query`. Keys after the query take the upper half."""
        half = self.count // 2
        exact = half // 2
        bucket = abs(distance)
        if bucket >= exact:
            steps = math.log(bucket / exact) / math.log(self.max_distance / exact) * (half - exact)
            bucket = min(half - 1, exact + int(steps + 1e-9))  # a whole step must not round down
        return bucket + (half if distance > 0 else 0)


@dataclass(frozen=True)
class Operand:
    """A tensor that a call brings besides q, k and v. A backend finds it in the plan's field of the same name."""

    name: str
    shape: tuple[int | Literal["rows", "heads", "queries", "keys"], ...]
    values: Literal["normal", "mask", "additive mask", "sinks", "slopes"]  # what the check fills it with
    trained: bool = False  # the check then compares its gradient too
    weight: bool = False  # it is a parameter, and stays fp32 under mixed precision


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """Which keys a query sees, and how it weighs them."""

    causal: bool = False
    window: int | None = None  # keys fewer than this many tokens away, on both sides unless causal
    neighborhood: Neighborhood | None = None
    masked: bool = False  # each call brings a boolean mask of its own
    score: Literal["softmax", "linear"] = "softmax"  # linear: q · k over its sum, for positive q and k
    bias: Buckets | Literal["dense", "constant"] | None = None  # constant: not trained, as an additive mask is
    scale: float | None = None  # None is 1 / sqrt(head_dim)
    dropout: float = 0.0
    softcap: float | None = None  # a scaled score s becomes softcap * tanh(s / softcap)
    sinks: bool = False  # each call brings a trained score for each head, which takes weight and has no value
    alibi: bool | Literal["given"] = False  # scores fall with distance, by the paper's slopes or by each call's own
    prefix: int | None = None  # all see a document's first tokens, and the rest is causal. `causal` then reads False
    chunk: int | None = None  # a document is cut into stretches of this many tokens, which do not see each other
    mask_mod: Callable[..., Any] | None = None  # FlexAttention's (b, h, q_idx, kv_idx), on top of the other masks
    score_mod: Callable[..., Any] | None = None  # (score, b, h, q_idx, kv_idx); applied last

    def __post_init__(self) -> None:
        if self.score not in ("softmax", "linear"):
            raise ValueError(f'score must be "softmax" or "linear", not {self.score!r}')
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, not {self.window}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must lie in [0, 1), not {self.dropout}")
        if self.scale is not None and self.scale <= 0:
            raise ValueError(f"scale must be positive, not {self.scale}")
        if self.neighborhood and (self.causal or self.window or self.bias or self.masked):
            raise ValueError("a neighborhood has its own causal axes, and takes no window, bias or mask")
        if self.score == "linear" and (self.bias or self.scale or self.dropout):
            raise ValueError("linear attention takes no bias, scale or dropout")
        for name in ("softcap", "prefix", "chunk"):
            if getattr(self, name) is not None and getattr(self, name) <= 0:
                raise PatternError(name, f"{name} must be positive, not {getattr(self, name)}")
        by_place = self.alibi or self.score_mod is not None or self.has_mask_mod
        if self.neighborhood is not None and by_place:
            raise PatternError("kernel", "a neighborhood takes no ALiBi, prefix, chunk, mask_mod or score_mod")
        if self.score == "linear" and (by_place or self.softcap or self.sinks):
            raise PatternError("score", "linear attention takes no cap, sinks, ALiBi, prefix, chunk or mod")
        if self.prefix and self.window:
            raise PatternError("prefix", "a window would hide the prefix. Write both as one mask_mod")
        if self.prefix and self.causal:
            object.__setattr__(self, "causal", False)  # a kernel's causal flag would cut the prefix

    def without_numbers(self) -> "Pattern":
        """The same for all patterns that differ only in how large their scale, dropout or cap is."""
        return replace(self, scale=None, dropout=0.5 if self.dropout else 0.0, softcap=1.0 if self.softcap else None)

    def sees(self, query: Any, key: Any) -> Any:
        """The masks that are rules about places in a document, beyond `causal` and `window`. None if it has none.

        The places are numbers or tensors. A field with a rule here is known to the oracle, the FLOP count and every
        backend that takes a mask.
        """
        rules = []
        if self.prefix:
            rules.append((key < self.prefix) | (key <= query))
        if self.chunk:
            rules.append(key // self.chunk == query // self.chunk)
        return reduce(operator.and_, rules) if rules else None

    @property
    def has_mask_mod(self) -> bool:
        """Whether a function says which keys a query sees: the user's, or `sees`."""
        return self.mask_mod is not None or self.sees(0, 0) is not None

    def __str__(self) -> str:
        changed = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        return f"Pattern({', '.join(f'{name}={getattr(self, name)!r}' for name in changed)})"

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The tensors that each call of this pattern brings."""
        found = []
        if isinstance(self.bias, Buckets):
            found.append(Operand("bias", (self.bias.count, "heads"), "normal", trained=True, weight=True))
        elif self.bias == "dense":
            found.append(Operand("bias", (1, "heads", "queries", "keys"), "normal", trained=True))
        elif self.bias == "constant":
            found.append(Operand("bias", (1, 1, "queries", "keys"), "additive mask"))
        if self.masked:
            found.append(Operand("mask", ("rows", 1, "queries", "keys"), "mask"))
        if self.sinks:
            found.append(Operand("sinks", ("heads",), "sinks", trained=True, weight=True))
        if self.alibi == "given":
            found.append(Operand("alibi_slopes", ("heads",), "slopes", weight=True))
        return tuple(found)

    @property
    def limits_span(self) -> bool:
        """Whether a query's place in its document decides which of the document's keys it sees."""
        return self.causal or self.window is not None

    @property
    def needs_mask(self) -> bool:
        """Whether a kernel needs more than a causal flag to know which keys of a whole row a query sees."""
        return self.window is not None or self.neighborhood is not None or self.masked or self.has_mask_mod

    @property
    def hides_padding(self) -> bool:
        """Whether no real query looks to the right of itself, which is where padding lies."""
        return self.causal

    @property
    def weights_can_underflow(self) -> bool:
        """Whether ALiBi or a score_mod can round a visible key's weight to zero, even where q and k score all alike."""
        return bool(self.alibi) or self.score_mod is not None

    @property
    def test_score_deviation(self) -> float | None:
        """The deviation of the scaled scores that shows this pattern's faults. None asks for positive q and k."""
        # A sharper softmax would hide all keys but one.
        return None if self.score == "linear" else 1.0


def any_score_mod(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    """Stands in a pattern for a score_mod that each call brings, and is what the operator check runs in its place."""
    return score * 0.75 + ((q_idx + 2 * kv_idx + h + b) % 5) * 0.5
