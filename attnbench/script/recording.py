"""A script as a workload: what its first start recorded, which is enough to repeat its attention calls without it."""

import site
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import cloudpickle
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from attnbench.attention.backend import UnavailableError
from attnbench.attention.bypass import unredirected
from attnbench.attention.check.case import with_strides
from attnbench.attention.intercept import flex_calls
from attnbench.attention.intercept.autocast import autocast_dtype, autocast_to
from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.written_out.rewriting import Place
from attnbench.attention.problem import Call
from attnbench.changes import Changes
from attnbench.config.schema import CellConfig, CompileSettings, TrainSettings
from attnbench.loop import phases
from attnbench.loop.precision import Precision
from attnbench.loop.ranks import Ranks
from attnbench.results.record import Habits
from attnbench.script import discreet_pickle
from attnbench.verify.calls import as_the_kernel_gets_it
from attnbench.workloads.base import AsIs, Term, Unswapped, Work, Workload
from attnbench.workloads.recorder import Recorder

ALIKE_CALLS = 1.2  # a step with so many times the recorded calls, or so few, is not like the recorded one
_TUNED = ("reduce-overhead", "max-autotune")  # a call that is checked alone needs neither
_QKV = ("q", "k", "v", "query", "key", "value")
_LIBRARIES = ("flash_attn", "xformers", "natten")
_OURS = ("attnbench", "torch", *_LIBRARIES)  # wherever they are installed


def library_folders() -> list[str]:
    """The entries of this process's import path that its attention libraries came from."""
    tops = (module for name, module in list(sys.modules.items()) if name.startswith(_LIBRARIES) and "." not in name)
    places = (place for module in tops for place in getattr(module, "__path__", None) or [vars(module).get("__file__")])
    return list(dict.fromkeys(str(Path(place).absolute().parent) for place in places if place))


def first_tensor(*values: Any) -> Tensor:
    return next(x for x in tree_leaves(values) if isinstance(x, Tensor))


@dataclass(frozen=True)
class Sample:
    """One call, with its real activations and its real result."""

    route: Route
    function: tuple[str, str]  # the module and the name of the real one
    arguments: tuple[Any, ...]
    named: dict[str, Any]
    output: Tensor
    autocast_dtype: torch.dtype | None

    @classmethod
    def of(cls, route: Route, original: Callable[..., Any], arguments: Any, named: Any, output: Any) -> Self:
        kind = (output := first_tensor(output)).device.type
        dtype = autocast_dtype(kind)
        return cls(route, (original.__module__, original.__name__), arguments, named, output, dtype)

    @property
    def given(self) -> list[Any]:
        return [*self.arguments, *self.named.values()]

    def save(self, file: Path) -> None:
        """A call can hold the script's own functions. They are stored whole, since importing it would run it."""
        installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib"))
        for name, module in list(sys.modules.items()):
            source = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if source and not source.startswith(installed) and module.__name__ == name and not name.startswith(_OURS):
                cloudpickle.register_pickle_by_value(module)
        torch.save(self, file, pickle_module=discreet_pickle)

    def in_bf16(self) -> Self:
        """As it would be under autocast, where the layers before it give bf16."""

        def cast(x: Any) -> Any:
            is_fp32 = isinstance(x, Tensor) and x.dtype == torch.float32
            return x.detach().bfloat16().requires_grad_(x.requires_grad) if is_fp32 else x

        arguments = (*map(cast, self.arguments[:3]), *self.arguments[3:])
        named = {name: cast(x) if name in _QKV else x for name, x in self.named.items()}
        return replace(self, arguments=arguments, named=named, output=cast(self.output), autocast_dtype=torch.bfloat16)

    def through(self, router: Router) -> Tensor:
        with self._autocast():
            return first_tensor(self.route(router, *self.arguments, **self.named))

    def as_written(self) -> Tensor:
        module, name = self.function
        function = unredirected(getattr(import_module(module), name))
        with self._autocast():
            compiled = function is flex_calls.as_written  # as every script that trains with it has it
            return first_tensor(
                (flex_calls.compiled_flex_attention() if compiled else function)(*self.arguments, **self.named)
            )

    def differentiate(self, output: Tensor, gradient: Tensor, *, keep_graph: bool = False) -> None:
        if output.requires_grad:
            leaves = [x for x in self.given if isinstance(x, Tensor) and x.requires_grad]
            torch.autograd.grad(output, leaves, gradient, retain_graph=keep_graph, allow_unused=True)

    def _autocast(self) -> AbstractContextManager[Any]:
        return autocast_to(self.output.device.type, self.autocast_dtype)


@dataclass
class CallKind:
    """The calls of one line that have one shape and one pattern."""

    number: int
    where: str
    shape: tuple[int, ...]  # of its first tensor
    device: torch.device
    sdpa_kernels: list[str]  # those that the script allows there
    count: int = 0  # in a step, without those that checkpointing repeats
    backward_passes: int = 0  # through those calls
    twice: bool = False  # one of them is differentiated in its turn, as for a gradient penalty
    repeated: bool = False  # a second backward pass goes through one of them
    gradient_layout: tuple[int, ...] | None = None  # the strides of an output's gradient

    @property
    def trains(self) -> bool:
        return bool(self.backward_passes)

    @property
    def counts(self) -> dict[bool, int]:
        """How many of its calls have a backward pass, and how many have none, as a teacher's or a frozen layer's."""
        trained = min(self.backward_passes, self.count)
        return {trains: count for trains, count in ((True, trained), (False, self.count - trained)) if count}

    def files(self, folder: Path) -> list[Path]:
        return [folder / f"{self.number}-{layer}.pt" for layer in ("first", "late")]


@dataclass(frozen=True)
class OwnSlips:
    """What is wrong with the script itself."""

    suspect_calls: list[str]
    document_leak: str | None
    different_function: str | None  # why it does not compute what the backends do
    notes: list[str]  # on what could not be tested


@dataclass(frozen=True)
class Recording:
    kinds: list[CallKind]
    shapes: set[tuple[int, ...]]  # of its calls' first tensors. If there are many, one kind stands for several
    places: list[Place]  # where it writes attention out
    device: torch.device
    habits: Habits
    inputs: tuple[torch.Size, ...]  # the shapes that its model got
    optimizers: int  # that step in a step
    idle_optimizers: set[int]  # by their numbers: those that it had made, and that did not step
    backward_passes: int
    recomputes: bool
    shared_pass: tuple[list[int], int] | None  # where forward passes share a backward pass: what `TokenCount` takes
    tokens: int | None  # in each step, if that is one number
    heads_come_first: bool  # so that its calls do not tell its tokens
    unswapped: list[Unswapped]
    ranks: int
    library_folders: list[str]  # where it found its attention libraries, which may be a checkout on its own path
    slips: OwnSlips

    @property
    def compiles(self) -> bool:
        return self.habits.compile != "eager"

    @property
    def has_merged_kinds(self) -> bool:
        return self.shapes != {kind.shape for kind in self.kinds}

    def save(self, folder: Path) -> None:
        torch.save(self, folder / "recording.pt")

    @staticmethod
    def load(folder: Path) -> "Recording":
        """Each run records anew, so this never opens a file that came with a folder."""
        return torch.load(folder / "recording.pt", weights_only=False)  # type: ignore[no-any-return]


class RecordedScript(Workload):
    """Its calls are counted for a whole step, with all its micro-batches."""

    def __init__(
        self, config: CellConfig, recording: Recording, folder: Path, device: torch.device, ranks: Ranks | None = None
    ) -> None:
        self.changes = Changes(config, recording.habits)
        own = CompileSettings(mode="inductor" if recording.habits.compile in _TUNED else recording.habits.compile)
        compile = config.compile if "compile" in self.changes.by_name else own
        train = TrainSettings(checkpointing=recording.recomputes)
        super().__init__(config.model_copy(update={"compile": compile, "train": train}), device, ranks)
        self.recording, self.folder = recording, folder
        self.precision = Precision(torch.float32, torch.float32)  # each call has its own dtype

    def samples(self, kind: CallKind, *, frozen: bool = False, as_used: bool = False) -> Iterator[Sample]:
        """With `as_used`, only those of q, k and v need a gradient that did in the script."""
        for file in filter(Path.exists, kind.files(self.folder)):
            sample: Sample = torch.load(file, self.device, weights_only=False)
            sample = sample.in_bf16() if "precision" in self.changes.by_name else sample
            qkv = [x for x in sample.given[:3] if isinstance(x, Tensor) and x.is_floating_point()]
            # Under reentrant checkpointing, the forward pass has no gradients.
            if not (as_used and kind.trains and any(x.requires_grad for x in qkv)):
                for x in qkv:
                    x.requires_grad_(kind.trains and not frozen)
            yield sample

    def run(self, steps: Iterator[None]) -> None:
        raise NotImplementedError("only the script itself can make its steps")

    def work(self, steps: int) -> Work:
        return Work(None, None)

    def calls_of(self, kind: CallKind, router: Router) -> list[Call]:
        """A mask that is a pattern can make two calls of one."""
        sample = next(self.samples(kind, as_used=True))

        def as_in_the_script(router: Router) -> None:
            output = sample.through(router)
            gradient = with_strides(torch.ones_like(output), kind.gradient_layout)
            for _ in range(1 + kind.repeated):
                sample.differentiate(output, gradient, keep_graph=True)

        try:
            calls = Recorder(router).calls_in(as_in_the_script)
        except UnavailableError as error:
            raise error.at(kind.where) from None
        return [replace(call, count=kind.count) for call in calls]

    def attention_calls(self) -> list[Call]:
        return [] if isinstance(self.backend, AsIs) else self._calls

    @cached_property
    def _calls(self) -> list[Call]:
        router, calls = Router(self.backend, compiled=self.config.compile.enabled), []
        for kind in self.recording.kinds:
            for call in self.calls_of(kind, router):
                self.backend.require(call.problem)
                for trains, count in kind.counts.items():
                    problem = replace(call.problem, backward=trains)
                    part = replace(call, problem=problem, count=count, twice=trains and kind.twice)
                    calls.append(as_the_kernel_gets_it(part, self.backend))
        return calls

    @property
    def needs_second_derivative(self) -> bool:
        return any(kind.twice for kind in self.recording.kinds)

    def own_attention(self) -> list[Term]:
        # The compiler makes something else of lines that are written out.
        is_repeatable = not (self.recording.places and self.config.compile.enabled)
        kinds = self.recording.kinds if isinstance(self.backend, AsIs) and is_repeatable else []
        return [
            Term(partial(self._as_written, kind, frozen=not trains), count, trains)
            for kind in kinds
            for trains, count in kind.counts.items()
        ]

    def _as_written(self, kind: CallKind, *, frozen: bool) -> Callable[[], None]:
        sample = next(self.samples(kind, frozen=frozen))
        gradient = torch.randn_like(sample.output)

        def step() -> None:
            phases.begin("forward")
            with sdpa_kernel([getattr(SDPBackend, name) for name in kind.sdpa_kernels]):
                output = sample.as_written()
            phases.begin("backward")
            sample.differentiate(output, gradient)

        return step

    def unswapped(self) -> list[Unswapped]:
        return self.recording.unswapped
