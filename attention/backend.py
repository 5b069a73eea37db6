"""A backend: its limits, its plan and its call. It never falls back to another."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, Self

import torch
from torch import Tensor

from attnbench.attention.layout.bias import bucket_line, dense_bias
from attnbench.attention.layout.order import Order
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Buckets, Pattern
from attnbench.attention.problem import FEATURES, Problem


@dataclass(frozen=True)
class Plan:
    """The last argument of a backend's call. It holds no document lengths, so new ones need no new graph."""

    backend: "Backend"
    pattern: Pattern
    order: Order
    causal: bool
    window: int | None
    scale: float
    dropout: float
    dtype: torch.dtype
    max_length: int  # no document is longer
    offsets: Tensor | None = None  # int32 bounds of the documents in the flattened batch
    mask: Tensor | None = None  # True where a query sees a key; broadcasts to [batch, heads, queries, keys]
    bias: Tensor | None = None  # added to the scaled scores; broadcasts likewise
    buckets: Tensor | None = None  # the bias bucket of each distance
    key_order: Order | None = None  # these three where padded keys of another sequence are taken out
    key_offsets: Tensor | None = None
    max_keys: int | None = None
    state: Any = None  # the backend's own

    @property
    def orders(self) -> tuple[Order, Order, Order]:
        """Of q, k and v."""
        keys = self.order if self.key_order is None else self.key_order
        return self.order, keys, keys

    @property
    def bounds(self) -> tuple[Tensor | None, Tensor | None, int, int]:
        """As varlen kernels take them: the offsets of queries and of keys, and the most of each in a document."""
        if self.max_keys is None:
            return self.offsets, self.offsets, self.max_length, self.max_length
        return self.offsets, self.key_offsets, self.max_length, self.max_keys

    def bind(self, bias: Tensor | None = None, mask: Tensor | None = None) -> "Plan":
        """Add this forward pass's bias (a bucket table, or dense) and mask. Once a pass, not once a layer."""
        if (bias is None) != (self.pattern.bias is None) or (mask is not None) != self.pattern.masked:
            raise ValueError(f"the bias and mask passed are not those that {self.pattern} announces")
        return self if bias is None and mask is None else self.backend.bind(self, bias, mask)


class UnavailableError(RuntimeError):
    """A backend cannot be used for this; the message says why."""

    def __init__(self, status: Literal["missing", "broken", "unsupported"], reason: str) -> None:
        super().__init__(reason)
        self.status = status


@dataclass(frozen=True)
class Library:
    name: str  # as pip knows it
    module: str
    install: str


@dataclass(frozen=True)
class Limits:
    supports: Mapping[str, Set[str]]  # FEATURES, for each device type that it runs on
    only: str | None = None  # the feature without which it has nothing to offer
    half_on_cuda: bool = False
    max_head_dim: int | None = None
    head_dim_multiple: int = 1
    equal_head_dims: bool = False  # of q and v
    capability: tuple[int, int] = (0, 0)  # the oldest CUDA card

    @property
    def features(self) -> frozenset[str]:
        return frozenset().union(*self.supports.values())

    def refuse_anywhere(self, problem: Problem) -> list[str]:
        if self.only and self.only not in problem.features:
            return [f"it only does {FEATURES[self.only]}"]
        return _lacking(problem, self.features, "")

    def refuse_here(self, problem: Problem) -> list[str]:
        device = problem.device.type
        if device not in self.supports:
            return [f"it needs {' or '.join(self.supports).upper()}"]
        reasons = _lacking(problem, self.supports[device], f" on {device.upper()}")
        dims = (problem.qk_dim, problem.v_dim)
        if device == "cuda" and self.half_on_cuda and not problem.half:
            reasons.append("it needs bf16 or fp16")
        if device == "cuda" and torch.cuda.get_device_capability(problem.device) < self.capability:
            reasons.append("it needs a card of compute capability {}.{} or newer".format(*self.capability))
        if self.max_head_dim and max(dims) > self.max_head_dim:
            reasons.append(f"its heads hold at most {self.max_head_dim} channels, not {max(dims)}")
        if any(dim % self.head_dim_multiple for dim in dims):
            reasons.append(f"its head size must be a multiple of {self.head_dim_multiple}")
        if self.equal_head_dims and problem.qk_dim != problem.v_dim:
            reasons.append("it needs queries and values of one head size")
        return reasons


def _lacking(problem: Problem, supported: Set[str], where: str) -> list[str]:
    lacking = [words for name, words in FEATURES.items() if name in problem.features - supported]
    return [f"it does not do {' or '.join(lacking)}{where}"] if lacking else []


@dataclass(frozen=True)
class TileShapes:
    """The boxes of a grid that a neighborhood kernel takes at a time. None leaves the choice to the backend."""

    q: tuple[int, ...] | None = None
    kv: tuple[int, ...] | None = None
    backward_q: tuple[int, ...] | None = None
    backward_kv: tuple[int, ...] | None = None


class Backend(ABC):
    name: str
    summary: str
    limits: Limits
    library: Library | None = None  # beyond torch; imported inside the methods, so that limits are known without it
    runs: Set[str] | None = None  # the fused kernel families that it may launch; None if it cannot know
    computes_in_fp32 = False  # whatever the inputs' dtype; its rows then say so
    tiles = TileShapes()  # `catalog.TILE_KEYS` says who reads which

    def with_tiles(self, tiles: TileShapes) -> Self:
        tiled = copy(self)
        tiled.tiles = tiles
        return tiled

    def load(self) -> None:
        """Import the library, or raise UnavailableError."""
        if not (library := self.library):
            return
        if find_spec(library.module.partition(".")[0]) is None:
            needs_gpu = "" if "cpu" in self.limits.supports else " (it needs a CUDA GPU)"
            raise UnavailableError("missing", f"{library.name} is not installed{needs_gpu}: {library.install}")
        try:
            import_module(library.module)
        except Exception as error:
            raise UnavailableError(
                "broken",
                f"{library.name} does not load ({type(error).__name__}: {error}). "
                f"Reinstall it for torch {torch.__version__}: {library.install}",
            ) from error

    def require(self, problem: Problem) -> None:
        """Raise UnavailableError unless this can compute `problem` here."""
        # Installing a library does not help with a pattern that it lacks, so that comes first.
        if not (reasons := self.limits.refuse_anywhere(problem)):
            self.load()
            reasons = self.limits.refuse_here(problem) or self.refuse(problem)
        if reasons:
            raise UnavailableError("unsupported", f"{self.name} cannot run this: {'; '.join(reasons)}")

    def plan(self, problem: Problem, lengths: Lengths) -> Plan:
        """Not compiled. Made once a run, or once a batch where lengths change. Assumes `require`."""
        pattern = problem.pattern
        if pattern.neighborhood and (lengths.width != pattern.neighborhood.tokens or lengths.batching != "fixed"):
            raise ValueError(f"a grid of {pattern.neighborhood.grid} needs whole rows of that many tokens")
        plan = Plan(
            backend=self,
            pattern=pattern,
            order=self.order(problem, lengths),
            causal=pattern.causal,
            window=pattern.window,
            scale=problem.scale,
            dropout=pattern.dropout,
            dtype=problem.dtype,
            max_length=lengths.width,
        )
        if isinstance(pattern.bias, Buckets):
            plan = replace(plan, buckets=bucket_line(pattern.bias, lengths.width, problem.device))
        return self.prepare(plan, problem, lengths)

    def refuse(self, problem: Problem) -> list[str]:
        """Reasons that `limits` cannot express. The library is loaded."""
        return []

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        return Order()

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        """Add what `call` needs: masks, block masks, offsets."""
        return plan

    def bind(self, plan: Plan, bias: Tensor | None, mask: Tensor | None) -> Plan:
        """In the graph, once a forward pass. By default the bias is made dense."""
        if bias is not None and plan.buckets is not None:
            bias = dense_bias(bias, plan.buckets, plan.dtype)
        if plan.mask is not None:
            mask = plan.mask if mask is None else plan.mask & mask
        return replace(plan, bias=bias, mask=mask)

    def fits_any_shape(self, plan: Plan) -> bool:
        """Whether this plan of whole rows would also serve other numbers of rows and tokens."""
        parts = (plan.pattern.neighborhood, plan.offsets, plan.mask, plan.bias, plan.buckets)
        return all(part is None for part in parts) and isinstance(plan.state, bool | None)

    def with_offsets(self, plan: Plan, offsets: Tensor, max_length: int) -> Plan | None:
        """In the graph: a packed row's plan for other documents. None if that takes their lengths on the host."""
        if plan.offsets is None or plan.mask is not None or plan.bias is not None or plan.state is not None:
            return None
        return replace(plan, offsets=offsets, max_length=max_length)

    @abstractmethod
    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        """[batch, tokens, heads, head_dim] in and out, in the plan's order."""


def repeat_kv(x: Tensor, heads: int) -> Tensor:
    """A KV head for every query head, for kernels that know no groups."""
    groups = heads // x.shape[2]
    return x if groups == 1 else x[:, :, :, None].expand(-1, -1, -1, groups, -1).flatten(2, 3)


_SHAPES = 8  # of rows without documents, as in a model whose stages have different lengths


class Planner:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._require = lru_cache(maxsize=64)(backend.require)
        self._for_rows = lru_cache(maxsize=_SHAPES)(self._plan)
        # Documents seldom come again, and a dense mask is large.
        self._for_documents: dict[Problem, tuple[Lengths, Plan]] = {}

    def __call__(self, problem: Problem, lengths: Lengths) -> Plan:
        if lengths.batching == "fixed":
            return self._for_rows(problem, lengths)
        latest = self._for_documents.get(problem)
        if latest is None or latest[0] != lengths:
            latest = self._for_documents[problem] = (lengths, self._plan(problem, lengths))
        return latest[1]

    def _plan(self, problem: Problem, lengths: Lengths) -> Plan:
        self._require(problem)
        # A plan outlives its forward pass, so it must not be made of inference tensors.
        with torch.inference_mode(False):
            return self.backend.plan(problem, lengths)
