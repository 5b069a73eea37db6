"""A backend: its limits, its plan and its call. It never falls back to another."""

import os
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib import import_module, metadata
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Self

import torch
from torch import Tensor

from attnbench.attention.catalog import FEATURES, Option, checked_options
from attnbench.attention.layout.bias import alibi_slopes, bucket_of_distance, dense_bias
from attnbench.attention.layout.masks import own_mask_mod
from attnbench.attention.layout.order import Order
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Buckets, Pattern
from attnbench.attention.problem import Problem, with_implied

LAYOUT = "  # [batch, tokens, heads, head_dim]"


def torch_cuda() -> str:
    """The CUDA that torch is built for, as wheels name it. For a CPU build, that of PyPI's torch."""
    return (torch.version.cuda or "13.0").replace(".", "")


def padded_heads(problem: Problem, sizes: Sequence[int]) -> list[str]:
    """Give the `slow_paths` of a kernel that is built for these head sizes, and rounds any other up."""
    size = max(problem.qk_dim, problem.v_dim)
    padded = next((built for built in sizes if built >= size), size)
    return [f"its kernel pads the head size {size} to {padded}"] if padded > 1.15 * size else []


def keywords(**values: Any) -> str:
    """Write the arguments that are set, each after a comma."""
    return "".join(f", {name}={value}" for name, value in values.items() if value)


@dataclass(frozen=True)
class Plan:
    """What a backend prepares before the layers run, and the last argument of its call.

    It holds no document lengths on the host, so a batch with other lengths needs no new compiled graph.
    """

    backend: "Backend"
    pattern: Pattern
    order: Order
    causal: bool
    window: int | None
    scale: float
    dropout: float
    dtype: torch.dtype
    width: int  # tokens in a row of queries
    max_seqlen: int  # no document is longer
    cu_seqlens: Tensor | None = None  # the int32 bounds of the documents in the flattened batch
    mask: Tensor | None = None  # True where a query sees a key; broadcasts to [batch, heads, queries, keys]
    bias: Tensor | None = None  # added to the scaled scores; broadcasts likewise
    buckets: Tensor | None = None  # the bias bucket of each distance
    key_order: Order | None = None  # these three are set where padded keys of another sequence are taken out
    cu_seqlens_k: Tensor | None = None
    max_seqlen_k: int | None = None
    state: Any = None  # the backend's own
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a further score in each query's softmax, which has no value
    alibi_slopes: Tensor | None = None  # [heads], in fp32: scores fall by this for each token of distance
    mask_mod: Callable[..., Tensor] | None = None  # hides keys on top of `causal`, `window` and the documents
    score_mod: Callable[..., Tensor] | None = None

    @property
    def orders(self) -> tuple[Order, Order, Order]:
        """The orders in which the backend takes q, k and v."""
        keys = self.order if self.key_order is None else self.key_order
        return self.order, keys, keys

    @property
    def varlen_arguments(self) -> tuple[Tensor | None, Tensor | None, int, int]:
        """cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k, as varlen kernels take them."""
        if self.max_seqlen_k is None:
            return self.cu_seqlens, self.cu_seqlens, self.max_seqlen, self.max_seqlen
        return self.cu_seqlens, self.cu_seqlens_k, self.max_seqlen, self.max_seqlen_k

    def with_documents(self, cu_seqlens: Tensor, max_seqlen: int) -> "Plan":
        return replace(self, cu_seqlens=cu_seqlens, max_seqlen=max_seqlen)

    def bind(self, bias: Tensor | None = None, mask: Tensor | None = None, **others: Any) -> "Plan":
        """Add the operands that the pattern announces. Layers that share them can share the result."""
        given = {name: x for name, x in {"bias": bias, "mask": mask, **others}.items() if x is not None}
        announced = [operand.name for operand in self.pattern.operands]
        if not given and not announced:
            return self
        if sorted(given.keys() - {"score_mod"}) != sorted(announced):
            raise ValueError(f"{self.pattern} announces the tensors {announced}, and the call brings {list(given)}")
        return self.backend.bind(self, given)


class UnavailableError(RuntimeError):
    """A backend cannot be used for this; the message says why."""

    def __init__(
        self,
        status: Literal["missing", "broken", "unsupported"],
        reason: str,
        *,
        backend: str | None = None,
        where: str | None = None,
    ) -> None:
        text = f"{backend} cannot run this: {reason}" if backend else reason
        super().__init__(f"at {where}, {text}" if where else text)
        self.status, self.reason, self.backend, self.where = status, reason, backend, where

    def at(self, where: str) -> "UnavailableError":
        """Return the same error, with the file and line of the call."""
        return UnavailableError(self.status, self.reason, backend=self.backend, where=where)


def require_one_launch(backend: str, lengths: Lengths) -> None:
    """Refuse a batch that is too large for a kernel that puts it on the second or third axis of CUDA's grid."""
    if (rows := max(len(lengths.rows), len(lengths.documents))) > 65_535:
        reason = f"its kernel takes at most 65,535 rows or documents a call, and this has {rows:,}. Split the batch"
        raise UnavailableError("unsupported", reason, backend=backend)


class UnreachableError(UnavailableError):
    """A model computes its attention where no backend can get it."""


@dataclass(frozen=True)
class Library:
    """A package beyond torch that a backend needs. Its version is recorded with every result."""

    name: str  # as pip knows it
    module: str
    install: str  # the command
    note: str = ""  # what else someone who installs it should know, for the docs

    def is_present(self) -> bool:
        """Whether its module's file is there. Nothing is imported, since a parent package may be another's."""
        name, *inner = self.module.split(".")
        if getattr(sys.modules.get(self.module), "is_a_stand_in", False):
            return False
        spec = find_spec(name)
        for part in inner:
            folders = spec and spec.submodule_search_locations
            spec = PathFinder.find_spec(part, list(folders)) if folders else None
        return spec is not None

    def version(self) -> str | None:
        try:
            return metadata.version(self.name)
        except metadata.PackageNotFoundError:
            return None


@dataclass(frozen=True)
class Kernels:
    """A family of kernels, as a profile recognises it."""

    family: str  # its name in tables
    pattern: str  # a regular expression that is found in their names, and in no other family's
    generated: bool = False  # a compiler writes them for each call, so equal names do not mean equal code
    fallback: str | None = None  # for an unfused path: what to say of any other backend that ends up there


@dataclass(frozen=True)
class Limits:
    """What a backend can do. A feature that it does not list is refused."""

    supports: Mapping[str, Set[str]]  # FEATURES, for each device type that it runs on
    only: str | None = None  # it refuses every problem that lacks this feature
    half_on_cuda: bool = False
    max_head_dim: int | None = None
    head_dim_multiple: int = 1
    equal_head_dims: bool = False  # of q and v
    capability: tuple[int, int] = (0, 0)  # the oldest CUDA card
    newest_capability: tuple[int, int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "supports", {device: with_implied(x) for device, x in self.supports.items()})

    @property
    def features(self) -> frozenset[str]:
        return frozenset().union(*self.supports.values())

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return self.capability <= capability <= (self.newest_capability or capability)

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
        if device == "cuda" and not self.runs_on(torch.cuda.get_device_capability(problem.device)):
            oldest, newest = ("{}.{}".format(*x) if x else "" for x in (self.capability, self.newest_capability))
            cards = oldest if oldest == newest else f"{oldest} to {newest}" if newest else f"{oldest} or newer"
            reasons.append(f"it needs a card of compute capability {cards}")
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


class Backend(ABC):
    """One implementation of some patterns. All that the harness knows of it is said by these attributes."""

    name: str
    summary: str
    limits: Limits
    library: Library | None = None  # imported inside the methods, so that limits are known without it
    kernels: Sequence[Kernels] | None = None  # the families that it may launch; None if it cannot know
    options: Mapping[str, Option] = MappingProxyType({})
    computes_in_fp32 = False  # whatever the inputs' dtype; its rows then say so
    often_fastest = False  # a ranking that leaves it out suggests it, if it could have run
    under_max_autotune = False  # these two are set for a cell that is compiled in this way
    under_cuda_graphs = False
    tunes_itself = False  # it times its own kernels at first use, and keeps the fastest
    fallback_hint: str | None = None  # what to try when it ran other kernels than its own
    may_get_patterns = True  # False for the oracle, which must not rely on our reading of a mask tensor
    takes_block_masks = False  # FlexAttention's BlockMask can stand for a call's `mask`
    state_holds_shapes = True  # False if the `state` of a plan for whole rows serves any number of rows and tokens
    _chosen: Mapping[str, Any] = MappingProxyType({})

    @property
    def choice(self) -> str | dict[str, str]:
        """What `get_backend` takes to give this one."""
        return self.name

    def with_options(self, **chosen: Any) -> Self:
        """A copy with these options set."""
        changed = copy(self)
        changed._chosen = {**self._chosen, **checked_options(self.name, self.options, chosen)}
        return changed

    def option(self, name: str) -> Any:
        return self._chosen[name] if name in self._chosen else self.options[name].default

    def forget_tuning(self) -> None:
        """Make a backend that tunes itself do so again. By default, delete the choices of Triton's autotuner."""
        if cache := os.environ.get("TRITON_CACHE_DIR"):
            for choice in Path(cache).rglob("*.autotune.json"):
                choice.unlink()

    def load(self) -> None:
        """Import the library, or raise UnavailableError."""
        if not (library := self.library):
            return
        if not self.is_installed():
            needs_gpu = "" if "cpu" in self.limits.supports else " (it needs a CUDA GPU)"
            raise UnavailableError("missing", f"{library.name} is not installed{needs_gpu}: {self.install_command()}")
        try:
            import_module(library.module)
        except Exception as error:
            cause = f"{library.name} does not load ({type(error).__name__}: {error})"
            raise UnavailableError("broken", f"{cause}. {self.repair_advice()}") from error

    def is_installed(self) -> bool:
        return self.library is None or self.library.is_present()

    def install_command(self) -> str:
        """The library's command, as this machine needs it."""
        assert self.library
        return self.library.install

    def repair_advice(self) -> str:
        # Without these flags pip would find it installed, or take the same build from its cache.
        again = "pip install --force-reinstall --no-deps --no-cache-dir"
        return f"Reinstall it for torch {torch.__version__}: {self.install_command().replace('pip install', again, 1)}"

    def compilations(self) -> int:
        """How many kernels its library has built or loaded in this process, apart from torch.compile."""
        return 0

    def require(self, problem: Problem) -> None:
        """Raise UnavailableError unless this can compute `problem` here."""
        # Installing a library does not help with a pattern that it lacks, so that comes first.
        if not (reasons := self.limits.refuse_anywhere(problem)):
            self.load()
            reasons = self.limits.refuse_here(problem) or self.refuse(problem)
        if reasons:
            raise UnavailableError("unsupported", "; ".join(reasons), backend=self.name)

    def plan(self, problem: Problem, lengths: Lengths) -> Plan:
        """Plan a problem that `require` has accepted. This runs outside the graph, once for each set of lengths."""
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
            width=lengths.width,
            max_seqlen=lengths.width,
            softcap=pattern.softcap,
            alibi_slopes=alibi_slopes(problem.heads, problem.device) if pattern.alibi is True else None,
            mask_mod=own_mask_mod(pattern, lengths, problem.device) if "mask_mod" in self.limits.features else None,
            score_mod=pattern.score_mod,
        )
        if isinstance(pattern.bias, Buckets):
            plan = replace(plan, buckets=bucket_of_distance(pattern.bias, lengths.width, problem.device))
        return self.prepare(plan, problem, lengths)

    def refuse(self, problem: Problem) -> list[str]:
        """Give the reasons against a problem that `limits` cannot express. The library is loaded by now."""
        return []

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        return Order()

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        """Add what `call` needs: masks, block masks, cu_seqlens."""
        return plan

    def bind(self, plan: Plan, operands: dict[str, Any]) -> Plan:
        """Put a call's operands into the plan. This runs in the graph. By default a bias table is made dense."""
        bound = replace(plan, **operands)
        if "bias" in operands and plan.buckets is not None:
            bound = replace(bound, bias=dense_bias(operands["bias"], plan.buckets, plan.dtype))
        if "mask" in operands and plan.mask is not None:
            bound = replace(bound, mask=plan.mask & operands["mask"])
        return bound

    def builds_dense_mask(self, problem: Problem) -> bool:
        """Say whether it turns this pattern into a mask tensor. If so, recognising a model's mask gains nothing."""
        return False

    def wants_pattern(self, problem: Problem) -> bool:
        """Say whether a model's mask tensor should reach this backend as the pattern that it stands for."""
        return not self.builds_dense_mask(problem)

    def slow_paths(self, problem: Problem) -> list[str]:
        """Say which of the problem's dtype and head sizes its kernel is slow at, and what would be faster."""
        return []

    def call_to_write(self, problem: Problem) -> str:
        """One line of Python that computes this problem with this backend, for someone who edits their own code."""
        documents = "" if problem.batching == "fixed" and not problem.padded_keys else ", lengths=Lengths(...)"
        operands = "".join(f", {operand.name}={operand.name}" for operand in problem.pattern.operands)
        return f'attnbench.attention.Attention({problem.pattern}, "{self.name}")(q, k, v{documents}{operands}){LAYOUT}'

    def fits_any_shape(self, plan: Plan) -> bool:
        """Whether this plan of whole rows would also serve other numbers of rows and tokens."""
        parts = (plan.pattern.neighborhood, plan.cu_seqlens, plan.mask, plan.bias, plan.buckets)
        by_place = plan.pattern.has_mask_mod or plan.pattern.alibi
        return (
            not by_place and all(part is None for part in parts) and (plan.state is None or not self.state_holds_shapes)
        )

    def with_cu_seqlens(self, plan: Plan, cu_seqlens: Tensor, max_seqlen: int) -> Plan | None:
        """Adapt a packed row's plan to other documents, in the graph. None if that needs their lengths on the host."""
        if plan.cu_seqlens is None or plan.mask is not None or plan.bias is not None or plan.state is not None:
            return None
        return plan.with_documents(cu_seqlens, max_seqlen)

    @abstractmethod
    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        """[batch, tokens, heads, head_dim] in and out, in the plan's order."""

    def call_packed(self, qkv: Tensor, kv_heads: int, plan: Plan) -> Tensor:
        """As `call`, for one projection with the heads of q, k and v side by side.

        A library that takes this writes one gradient in place. Otherwise the three are copied together.
        """
        q, k, v = split_heads(qkv, kv_heads)
        return self.call(q, k, v, plan)


def split_heads(qkv: Tensor, kv_heads: int) -> tuple[Tensor, ...]:
    return qkv.split([qkv.shape[-2] - 2 * kv_heads, kv_heads, kv_heads], dim=-2)  # type: ignore[no-any-return]


def attend(q: Tensor, k: Tensor, v: Tensor, plan: Plan, **operands: Tensor | None) -> Tensor:
    """One whole call, on tensors that are in the plan's order."""
    return plan.backend.call(q, k, v, plan.bind(**operands))


def attend_packed(q: Tensor, k: Tensor, v: Tensor, plan: Plan, **operands: Tensor | None) -> Tensor:
    """As `attend`, by way of the backend's call for one projection."""
    return plan.backend.call_packed(torch.cat([q, k, v], dim=2), k.shape[2], plan.bind(**operands))


def attend_in_order(q: Tensor, k: Tensor, v: Tensor, plan: Plan, **operands: Tensor | None) -> Tensor:
    """One whole call, on tensors in the model's order, which are put into the plan's and back."""
    queries, keys, values = plan.orders
    return queries.leave(attend(queries.enter(q), keys.enter(k), values.enter(v), plan, **operands))


def differ(size: int, other: int) -> bool:
    """Compare by a branch, since in a graph even bool() of a symbol is a symbol, which no kernel takes as a flag."""
    if size != other:  # noqa: SIM103
        return True
    return False


def repeat_kv(x: Tensor, heads: int) -> Tensor:
    """A KV head for every query head, for kernels that know no groups."""
    groups = heads // x.shape[2]
    return x if groups == 1 else x[:, :, :, None].expand(-1, -1, -1, groups, -1).flatten(2, 3)


_MAX_SEQLENS = 3  # the most values of max_seqlen below the row's width, since each can need its own graph
_SHAPES = 8  # of rows without documents, as in a model whose stages have different lengths


class Stopwatch:
    seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


PLANNING = Stopwatch()  # the host's time for all plans in this process


@contextmanager
def planning_for(device: torch.device) -> Iterator[None]:
    """Plans for a GPU are made on one thread. The others would go on spinning, and slow the one that launches."""
    threads = torch.get_num_threads()
    is_narrowed = device.type != "cpu" and threads > 1
    if is_narrowed:
        torch.set_num_threads(1)
    try:
        with PLANNING.running():
            yield
    finally:
        if is_narrowed:
            torch.set_num_threads(threads)


_without_numbers = lru_cache(maxsize=64)(Problem.without_numbers)


class Planner:
    """Makes a backend's plans, and keeps the latest ones."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self._require = lru_cache(maxsize=64)(backend.require)
        self._for_rows = lru_cache(maxsize=_SHAPES)(self._plan)
        # Documents seldom come again, and a dense mask is large.
        self._for_documents: dict[Problem, tuple[Problem, Lengths, Plan]] = {}
        self._max_seqlens: set[int] = set()

    def __call__(self, problem: Problem, lengths: Lengths) -> Plan:
        if lengths.batching == "fixed":
            return self._for_rows(problem, lengths)
        latest = self._for_documents.get(alike := _without_numbers(problem))
        if latest is None or latest[:2] != (problem, lengths):
            latest = self._for_documents[alike] = (problem, lengths, self._plan(problem, self._in_few_steps(lengths)))
        return latest[2]

    def _in_few_steps(self, lengths: Lengths) -> Lengths:
        """The first values of `max_seqlen` are granted. Later batches take the next one up, or the row's width."""
        wanted = lengths.max_seqlen
        if wanted < lengths.width and len(self._max_seqlens) < _MAX_SEQLENS:
            self._max_seqlens.add(wanted)
        return replace(lengths, bound=min([lengths.width, *(step for step in self._max_seqlens if step >= wanted)]))

    def _plan(self, problem: Problem, lengths: Lengths) -> Plan:
        self._require(problem)
        # A plan outlives its forward pass, so it must not be made of inference tensors.
        with torch.inference_mode(False), planning_for(problem.device):
            return self.backend.plan(problem, lengths)
