"""All that timing and profiling need of what they measure."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from attnbench.attention.backend import Backend, Limits, Plan
from attnbench.attention.catalog import AS_IS, BEST, FEATURES
from attnbench.attention.problem import Call, Problem
from attnbench.attention.registry import get_backend
from attnbench.config.schema import CellConfig
from attnbench.loop.feed import Served
from attnbench.loop.precision import PRECISIONS
from attnbench.loop.ranks import Ranks
from attnbench.results.record import CodeEvent


@dataclass(frozen=True)
class Work:
    """What some steps got done on this rank."""

    tokens: int | None  # real ones
    slots: int | None  # with padding
    flops: float | None = None
    data_seconds: float = 0.0  # spent in the loader


@dataclass(frozen=True)
class Unswapped:
    """Attention that no backend gets."""

    event: CodeEvent  # its line, how it is computed, and its calls in one forward pass
    shapes: tuple[tuple[int, ...], ...] | None  # of q, kᵀ and v as `bmm` takes them, if it is written out


class AsIs(Backend):
    """Stands for no backend: the workload's calls go where its own code sends them."""

    name = AS_IS
    summary = "the model's own attention"
    limits = Limits({})
    may_get_patterns = False

    def require(self, problem: Problem) -> None:
        pass

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        raise AssertionError("no call is sent here")


class AnyBackend(Backend):
    """Stands for `best` until that is chosen. It accepts every call, and computes none."""

    name = BEST
    summary = "the fastest for each kind of call"
    limits = Limits({"cpu": set(FEATURES), "cuda": set(FEATURES)})

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        raise AssertionError("its calls are only recorded")


class Term(NamedTuple):
    """A part of attention's time."""

    make_step: Callable[[], Callable[[], None]]  # a step is that part alone
    times: float  # in a forward pass
    trains: bool = True  # or else checkpointing does not repeat it
    kind: str = ""


class Workload(ABC):
    """Something that makes steps and calls attention in them.

    The three abstract methods are enough to time and profile it. Each of the others adds a figure or a finding.
    """

    is_attention_alone = False  # its steps hold nothing else, so attention needs no timing of its own
    is_users_code = False  # so a forward pass may change anything, even parameters

    def __init__(self, config: CellConfig, device: torch.device, ranks: Ranks | None = None) -> None:
        self.config, self.device, self.ranks = config, device, ranks or Ranks()
        self.precision = PRECISIONS[config.precision]
        self.backward = config.pass_ != "forward"

    @cached_property
    def backend(self) -> Backend:
        """The backend that the cell names, with its options."""
        if self.config.attention == BEST:
            return AnyBackend()
        if self.config.attention == AS_IS:
            return AsIs()
        backend = get_backend(self.config.attention).with_options(**self.config.options)
        backend.under_max_autotune = self.config.compile.mode == "max-autotune"
        backend.under_cuda_graphs = self.config.compile.cuda_graphs
        return backend

    @abstractmethod
    def run(self, steps: Iterator[None]) -> None:
        """Make one step each time that `steps` yields. `phases.begin` tells a profile of its parts."""

    @abstractmethod
    def attention_calls(self) -> list[Call]:
        """List the calls of one typical forward pass."""

    @abstractmethod
    def work(self, steps: int) -> Work:
        """Count what the latest steps got done."""

    def calls_just_served(self) -> dict[Served, list[Call]]:
        """List the calls of the batches to check again after a window."""
        return {"last": self.attention_calls()}

    def which_steps_were_usual(self, count: int) -> list[bool]:
        """Say which of so many latest steps were like the timed ones. All ranks must ask, and get one answer."""
        return [True] * count

    def made_usual_steps(self, count: int) -> bool:
        return all(self.which_steps_were_usual(count))

    def unswapped(self) -> list[Unswapped]:
        return []

    def own_attention(self) -> list[Term]:
        """List the terms of attention's time where no backend gets the calls."""
        return []

    def open_batches(self, seed: int) -> Callable[[], None]:
        """Get the batches of this seed ready. Calling the result makes the steps take them."""
        return lambda: None

    @property
    def needs_second_derivative(self) -> bool:
        """Whether attention's gradients are differentiated too, as under a gradient penalty."""
        return False

    @property
    def starting_steps(self) -> int:
        """How many steps it takes until the compiled code is loaded and all that lasts is allocated."""
        return 2

    @property
    def last_loss(self) -> Tensor | None:
        return None

    def weights(self) -> list[Tensor]:
        """List the parameters and the buffers."""
        return []

    def uncompiled_models(self) -> dict[str, nn.Module]:
        """Give the outermost modules by name, if their parts can be timed. Hooks would change compiled code."""
        return {}

    def load_samples_here(self, seconds: float) -> None:  # noqa: B027 (optional)
        """For about so long, do in this process what the loader's workers do."""

    def optimizers(self) -> Sequence[Optimizer]:
        return ()

    def held_bytes(self) -> tuple[int, int]:
        """Count the inputs that are made beforehand: one step's bytes, and those that only wait for their turn."""
        return 0, 0

    def spare_forward_pass(self) -> Callable[[], object] | None:
        """A forward pass that changes nothing, if the workload can make one."""
        return None
