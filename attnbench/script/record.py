"""A script's first start: it runs as it is, uncompiled, and a few of its steps are recorded."""

import time
from collections.abc import Callable, Generator
from functools import partial
from operator import attrgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch._inductor import config as inductor

from attnbench.attention import compat
from attnbench.attention.backend import Backend, Limits, Plan, UnavailableError
from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.gradients import in_a_backward_pass, when_differentiated
from attnbench.attention.intercept.router import Router
from attnbench.config.schema import TUNING_OPTIONS
from attnbench.processes.messages import Recorded
from attnbench.profiling.memory import most_taken
from attnbench.script.channel import Stopped
from attnbench.script.own_slips import SlipsOfTheFirstStart
from attnbench.script.passes import PassFinder
from attnbench.script.recording import ALIKE_CALLS, CallKind, Recording, Sample, first_tensor, library_folders
from attnbench.script.steps import StepHooks
from attnbench.script.tokens import TokenCount
from attnbench.script.wrapping import frames, wrap
from attnbench.source_lines import calling_line
from attnbench.timing.timer import Clock
from attnbench.workloads.recorder import Recorder

_OPTIMIZER_STEPS = 15  # repeated ones, after which an optimizer that has not stepped is taken to be unused
_STEPS_FOR_TOKENS = 3
_SECONDS_FOR_A_FIRST_ANSWER = 2
_MAX_KINDS = 32
_TUNINGS = (*TUNING_OPTIONS, "triton.cudagraphs")
_UNDER_TORCH_FUNC = (
    "the script calls attention inside a transform of torch.func, such as vmap or jvp, where attnbench cannot record "
    "it. `attnbench exec` can still run it with a backend in plain PyTorch, such as naive"
)


class _TakesNoMask(Backend):
    """A router with this backend reads each mask as a pattern, and so tells calls apart by what their masks say."""

    name, limits = "", Limits({})

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        raise AssertionError("its calls are only recorded")


class FirstStart(StepHooks):
    def __init__(self, folder: Path) -> None:
        self._needed = 0  # optimizers in a step, once the first has shown it
        self._idle: set[int] = set()
        self._kinds: dict[Any, CallKind] | None = None  # while a step is recorded
        self._recorder = Recorder(Router(_TakesNoMask()))
        self._tokens = TokenCount()
        self._finder = PassFinder()
        self._slips = SlipsOfTheFirstStart()
        self._passes: list[tuple[list[int], int]] = []  # one for each backward pass of the recorded step
        self._shapes: set[torch.Size] = set()  # of the calls with gradients, in all steps
        self._calls, self._calls_of_steps = 0, list[int]()  # in this step, and in each earlier one that only trained
        self._compilers: set[str] = set()
        self._compiled = self._recomputed = self._tuned = False
        self._training_began: float | None = None
        super().__init__(folder)
        wrap(torch, "compile", self._compile)

    def ends_a_step(self) -> bool:
        stepped = len(set(self.stepped))
        if not self._needed and (stepped >= len(self.optimizers) or len(self.stepped) - stepped >= _OPTIMIZER_STEPS):
            self._needed = stepped
            self._idle = {number for optimizer, number in self.optimizers.items() if optimizer not in self.stepped}
        if not self._needed or stepped < self._needed:
            return False
        self._calls_of_steps += [] if self.non_training_events else [self._calls]
        self._calls = 0
        return True

    def after_backward(self) -> None:
        self._tokens.end_pass()
        if self._kinds is not None:
            self._passes.append(self._finder.summary())
            self._finder = PassFinder()

    def steps(self) -> Generator[None, None, None]:
        # A step that also evaluates has calls that training has not. One of the next few will do without.
        for _ in range(_STEPS_FOR_TOKENS):
            self._kinds, self._passes, before = {}, [], self.backward_passes
            with self._recorder.watching():
                yield
            if not self.non_training_events:
                break
        kinds, self._kinds, passes = list((self._kinds or {}).values()), None, self.backward_passes - before
        if not kinds:
            self.halt(Stopped(reason=self._why_no_call()))
        self._finder, device = PassFinder(), kinds[0].device  # the old one holds the step's graph
        shared = next((each for each in self._passes if each[0] not in ([], [0])), None)
        self._slips.stop_reading_masks()
        counts, seconds, clock = [], list[float](), Clock(device)
        while len(seconds) < _STEPS_FOR_TOKENS and (self._compiled or sum(seconds) < _SECONDS_FOR_A_FIRST_ANSWER):
            counts.append(tokens := TokenCount(*shared or ()))
            self._tokens, began = tokens, clock.settled()
            yield
            seconds.append(self.ranks.highest(clock.settled() - began))
        steady = all(x.is_right and isinstance(x.real, int) and x.slots == counts[0].slots for x in counts)
        recording = Recording(
            kinds=kinds,
            optimizers=self._needed,
            idle_optimizers=self._idle,
            backward_passes=passes,
            compile_mode=self._compile_mode(),
            recomputes=self._recomputed,
            matmul_precision="high" if _uses_tf32() else "highest",
            shared_pass=shared,
            tokens=counts[0].slots if steady else None,
            unswapped=self._recorder.unswapped,
            ranks=self.ranks.count,
            library_folders=library_folders(),
            slips=self._slips.summary(self.ranks, self._compile_mode()),
        )
        calls_change = max(self._calls_of_steps, default=0) > ALIKE_CALLS * min(self._calls_of_steps, default=0)
        gpus = self.ranks.gather(
            f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else ""
        )
        if not self.ranks.index:
            recording.save(self.folder)
        self.say(
            Recorded(
                torch=str(torch.__version__),
                gpus=list(filter(None, gpus)),
                distributed=torch.distributed.is_available() and torch.distributed.is_initialized(),
                gpu_bytes=most_taken(device) if device.type == "cuda" else 0,
                tuned_compile=self._tuned or any(attrgetter(*_TUNINGS)(inductor)),
                step_ms=1000 * (fmean(seconds) if calls_change else min(seconds)),
                calls_change=calls_change,
                compiles=self._compiled,
                shapes_change=len(self._shapes) > len({kind.shape for kind in kinds}),
                training_began=self._training_began or time.time(),
            )
        )

    def on_call(self, route: Route, original: Callable[..., Any], arguments: Any, named: Any) -> Any:
        if compat.inside_torch_func():
            self.halt(Stopped(reason=f"at {calling_line()}, {_UNDER_TORCH_FUNC}"))
        if not self._training_began and self.optimizers:  # an earlier call may be preprocessing, by a frozen encoder
            self._training_began = time.time()
        self._calls += 1
        if torch.is_grad_enabled() and not (q := first_tensor(arguments, named)).is_nested:
            self._shapes.add(q.shape)
        with self._recorder.not_watching():
            with compat.without_dispatch_modes():  # selective checkpointing counts the operators that it sees
                self._tokens.add(route, arguments, named)
                self._slips.add(route, arguments, named, self.backward_passes)
            output = original(*arguments, **named)
            if self._kinds is not None:
                with (
                    compat.without_dispatch_modes(),
                    torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda x: x),
                ):
                    self._note(Sample.of(route, original, arguments, named, output))
            return output

    def _note(self, sample: Sample) -> None:
        assert self._kinds is not None
        q, where = first_tensor(sample.arguments, sample.named), calling_line()
        try:
            with torch.no_grad():
                calls = self._recorder.calls_in(sample.through)
            key: Any = (where, q.shape, *(call.problem for call in calls))
        except UnavailableError as error:  # each backend's row will say so
            key = (where, str(error))
        if key not in self._kinds and len(self._kinds) == _MAX_KINDS:
            self.halt(Stopped(reason=f"a step has more than {_MAX_KINDS} kinds of attention call, the limit"))
        kind = self._kinds.setdefault(
            key,
            CallKind(
                len(self._kinds), where, tuple(q.shape), q.device, [x.name for x in compat.enabled_sdpa_kernels()]
            ),
        )
        # Whether a call needs gradients does not tell: checkpointing makes a trained one twice, or first without them.
        when_differentiated(first_tensor(sample.output), partial(_count_backward_pass, kind))
        if in_a_backward_pass():
            self._recomputed = True
            return
        kind.count += 1
        if sample.output.grad_fn:
            self._finder.add(sample.given, sample.output)
        self._compiled |= any(frame.f_code.co_name == "compile_wrapper" for frame in frames())
        # The first layer's, and a late one's: scores grow with depth.
        if not self.ranks.index and kind.count.bit_count() == 1:
            before = self.non_training_events
            sample.save(kind.files(self.folder)[kind.count > 1])
            self.non_training_events = before

    def _compile(self, compile: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._compilers.add(str(named.get("backend", "inductor")))
        self._tuned |= named.get("mode") not in (None, "default") or any(
            map((named.get("options") or {}).get, _TUNINGS)
        )
        return compile(*arguments, **named)

    def _compile_mode(self) -> str:
        if not self._compiled:
            return "eager"
        return "aot_eager" if self._compilers and "inductor" not in self._compilers else "inductor"

    def _why_no_call(self) -> str:
        lines = ", ".join(f"{each.event.where} ({each.event.reason})" for each in self._recorder.unswapped)
        return (
            "the script's steps make no attention call that can be swapped, so all rows would tie. "
            + (f"It has attention at {lines}. " if lines else "")
            + "It must call scaled_dot_product_attention, flex_attention, flash-attn, xformers or NATTEN; "
            'in transformers, pass attn_implementation="sdpa"'
        )


def _count_backward_pass(kind: CallKind, gradient: Tensor, earlier_passes: int) -> None:
    kind.backward_passes += 1
    kind.twice |= torch.is_grad_enabled()
    kind.repeated |= earlier_passes > 0
    kind.gradient_layout = gradient.stride()


def _uses_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
