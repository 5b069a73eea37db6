"""A script's first start: it runs as it is, uncompiled, and a few of its steps are recorded."""

import math
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from attnbench.attention import compat
from attnbench.attention.backend import Backend, Limits, Plan, UnavailableError
from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.gradients import in_a_backward_pass, when_differentiated
from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.written_out import places
from attnbench.attention.intercept.written_out.rewriting import PLACES
from attnbench.changes.changing_sizes import SizeWatch
from attnbench.changes.model import MODEL, Root
from attnbench.processes.messages import ChangingSizes, Recorded
from attnbench.profiling.memory import most_taken
from attnbench.script import channel
from attnbench.script.channel import Stopped
from attnbench.script.habits import OwnCompiling, bf16_is_quicker, habits_of
from attnbench.script.own_slips import SlipsOfTheFirstStart
from attnbench.script.passes import PassFinder
from attnbench.script.recording import ALIKE_CALLS, CallKind, Recording, Sample, first_tensor, library_folders
from attnbench.script.steps import StepHooks
from attnbench.script.tokens import TokenCount, has_its_heads_first
from attnbench.script.wrapping import wrap
from attnbench.source_lines import calling_line
from attnbench.timing.timer import Clock
from attnbench.workloads.recorder import Recorder
from attnbench.workloads.written_out import Search

_OPTIMIZER_STEPS = 15  # repeated ones, after which an optimizer that has not stepped is taken to be unused
_STEPS_FOR_TOKENS = 3
_SECONDS_FOR_A_FIRST_ANSWER = 2
_STEPS_FOR_RARE_SHAPES = 32
_MANY_KINDS = 32  # from here on, a new shape joins the kind that is nearest in size
_MUCH_LARGER = 1.25
_NO_CALL = "the script's steps make no attention call that can be swapped"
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
    def __init__(self, folder: Path, *, looks_further: bool) -> None:
        """With `looks_further`, the script goes on after `Recorded`, since a size may change only seldom."""
        self._looks_further, self._has_answered, self._sizes = looks_further, False, SizeWatch()
        self._needed = 0  # optimizers in a step, once the first has shown it
        self._idle: set[int] = set()
        self._kinds: dict[Any, CallKind] | None = None  # while a step is recorded
        self._recorder = Recorder(Router(_TakesNoMask()))
        self._watching, self._can_take_the_next_step = ExitStack(), False
        self._tokens = TokenCount()
        self._finder = PassFinder()
        self._slips = SlipsOfTheFirstStart()
        self._passes: list[tuple[list[int], int]] = []  # one for each backward pass of the recorded step
        self._shapes: set[torch.Size] = set()  # of the calls with gradients, in all steps
        self._calls, self._calls_of_steps = 0, list[int]()  # in this step, and in each earlier one that only trained
        self._recorded_shapes: set[tuple[int, ...]] = set()
        self._inputs: list[list[torch.Size]] = [[]]  # of the model, in each step
        self._compiling = OwnCompiling()
        self._recomputed = False
        self._training_began: float | None = None
        super().__init__(folder)
        self._first_step.enter_context(register_module_forward_pre_hook(self._on_a_modules_call))
        for way_to_save in ("state_dict", "__getstate__"):
            # Put back before the timed steps, in each of which an EMA may ask every module for its weights.
            self._first_step.enter_context(patch.object(nn.Module, way_to_save, getattr(nn.Module, way_to_save)))
            wrap(nn.Module, way_to_save, self._give_the_weights)

    def ends_a_step(self) -> bool:
        stepped = len(set(self.stepped))
        if not self._needed and (stepped >= len(self.optimizers) or len(self.stepped) - stepped >= _OPTIMIZER_STEPS):
            self._needed = stepped
            self._idle = {number for optimizer, number in self.optimizers.items() if optimizer not in self.stepped}
        if not self._needed or stepped < self._needed:
            return False
        self._calls_of_steps += [] if self.non_training_events else [self._calls]
        self._calls = 0
        self._inputs.append([])
        return True

    def after_backward(self) -> None:
        self._training_began = self._training_began or time.time()
        self._tokens.end_pass()
        if self._kinds is not None:
            self._passes.append(self._finder.summary())
            self._finder = PassFinder()

    def steps(self) -> Generator[None, None, None]:
        self.watch_inputs()
        search = Search()
        with search:
            passes = yield from self._record_a_step()
        if self._recorder.swap_written_out(search):
            with patch.object(places.STATE, "is_recording", True):
                passes = yield from self._record_a_step()
        kinds, self._kinds = list((self._kinds or {}).values()), None
        device, counts, inputs = self._device(kinds), [self._tokens], self._inputs[-2]
        self._finder = PassFinder()  # the old one holds the step's graph
        shared = next((each for each in self._passes if each[0] not in ([], [0])), None)
        self._slips.stop_reading_masks()
        seconds, clock, first = list[float](), Clock(device), len(self._inputs) - 2
        with_known_shapes = list[float]()
        timed_from = time.time()
        while len(seconds) < _STEPS_FOR_TOKENS and (
            self._compiling.mode != "eager" or sum(seconds) < _SECONDS_FOR_A_FIRST_ANSWER
        ):
            counts.append(tokens := TokenCount(*shared or ()))
            self._tokens, known, began = tokens, self._shapes_so_far(), clock.settled()
            yield
            seconds.append(self.ranks.highest(clock.settled() - began))
            with_known_shapes += [] if self.ranks.highest(self._shapes_so_far() - known) else seconds[-1:]
        timed = timed_from, time.time()
        # The timed steps ran their written-out attention as it is, so only the recorded one has counted its tokens.
        counts = ([] if shared else counts[:1]) if PLACES else counts[1:]
        steady = all(x.is_right and isinstance(x.real, int) and x.slots == counts[0].slots for x in counts)
        habits = habits_of(self.optimizers, self._compiling.mode, device)
        recording = Recording(
            kinds=kinds,
            shapes=self._recorded_shapes,
            places=PLACES,
            device=device,
            habits=habits,
            inputs=tuple(dict.fromkeys(inputs)),
            optimizers=self._needed,
            idle_optimizers=self._idle,
            backward_passes=passes,
            recomputes=self._recomputed,
            shared_pass=shared,
            tokens=counts[0].slots if counts and steady else None,
            heads_come_first=any(has_its_heads_first(kind.shape, inputs) for kind in kinds),
            unswapped=self._recorder.unswapped,
            ranks=self.ranks.count,
            library_folders=library_folders(),
            slips=self._slips.summary(self.ranks, habits.compile),
        )
        if PLACES:  # only the recorded step has made their calls
            self._calls_of_steps = self._calls_of_steps[-len(seconds) :]
        inputs_change = len({frozenset(each) for each in self._inputs[first:-1]}) > 1
        if inputs_change:
            channel.send(ChangingSizes(self._sizes.changing))
        shapes_change = inputs_change or not self._shapes <= self._recorded_shapes
        calls_change = max(self._calls_of_steps, default=0) > ALIKE_CALLS * min(self._calls_of_steps, default=0)
        typical = median if shapes_change else min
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
                tuned_compile=self._compiling.is_tuned,
                step_ms=1000 * (fmean(seconds) if calls_change else typical(with_known_shapes or seconds)),
                only_new_shapes=not with_known_shapes,
                calls_change=calls_change,
                habits=habits,
                bf16_is_quicker=bf16_is_quicker(device),
                written_out=search.edits(),
                why_no_call=None if kinds else _NO_CALL,
                shapes_change=shapes_change,
                timed=timed,
                training_began=self._training_began or time.time(),
            )
        )
        # Batches that are padded to their longest row may nearly all have the full length.
        self._has_answered = True
        for _ in range(_STEPS_FOR_RARE_SHAPES if self._looks_further and MODEL.roots else 0):
            yield

    def _shapes_so_far(self) -> int:
        return len(self._shapes) + len({shape for shapes in self._inputs for shape in shapes})

    def _record_a_step(self) -> Generator[None, None, int]:
        """Return its backward passes. One that also evaluates has calls that training has not, so take the next."""
        for steps_left in reversed(range(_STEPS_FOR_TOKENS)):
            self._kinds, self._passes, before = {}, [], self.backward_passes
            self._tokens, self._recorded_shapes = TokenCount(), set()
            self._finder = PassFinder()
            self._can_take_the_next_step = steps_left > 0
            with self._watching:
                self._watching.enter_context(self._recorder.watching())
                yield
            if not self.non_training_events:
                break
        self._can_take_the_next_step = False
        return self.backward_passes - before

    def before_evaluating(self) -> None:
        """This step will not be used, and recording makes sampling many times as slow."""
        if self._can_take_the_next_step:
            self._kinds = None
            self._watching.close()

    def _device(self, kinds: list[CallKind]) -> torch.device:
        weights = (x for each in self.stepped for group in each.param_groups for x in group["params"])
        return kinds[0].device if kinds else next(weights).device

    def on_the_models_call(self, root: Root, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        new = self._sizes.add(MODEL.roots.index(root), (arguments, named))
        # It is said before the call, since a new shape can cost seconds. Fewer rows may be just an epoch's last batch.
        if self._has_answered and any(size.dim > 0 for size in new):
            channel.send(ChangingSizes(self._sizes.changing))
        return super().on_the_models_call(root, arguments, named)

    def on_inputs(self, shapes: list[torch.Size]) -> None:
        self._inputs[-1] += shapes

    def _on_a_modules_call(self, module: nn.Module, _: Any) -> None:
        if not self._training_began and next(module.parameters(), None) is not None:  # a transform has no weights
            self._note_a_use_of_weights()

    def _give_the_weights(self, give: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """A script may save a checkpoint before its first pass."""
        self._note_a_use_of_weights()
        return give(*arguments, **named)

    def _note_a_use_of_weights(self) -> None:
        if not self._training_began and self.optimizers:  # an earlier one may be preprocessing, by a frozen encoder
            self._training_began = time.time()

    def on_call(self, route: Route, original: Callable[..., Any], arguments: Any, named: Any) -> Any:
        if compat.inside_torch_func():
            self.halt(Stopped(reason=f"at {calling_line()}, {_UNDER_TORCH_FUNC}"))
        self._note_a_use_of_weights()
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
            key = (where, None, str(error))
        self._recorded_shapes.add(tuple(q.shape))
        is_like_another = key not in self._kinds and len(self._kinds) >= _MANY_KINDS and self._like(key, q)
        key = is_like_another or key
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
        self._compiling.note_a_call()
        # The first layer's, and a late one's: scores grow with depth.
        if not self.ranks.index and kind.count.bit_count() == 1 and not is_like_another:
            before = self.non_training_events
            sample.save(kind.files(self.folder)[kind.count > 1])
            self.non_training_events = before

    def _like(self, key: Any, q: Tensor) -> Any:
        """Find the key of a kind that differs only in its shape. A call that is far larger than all gets its own."""
        assert self._kinds is not None
        sizes = {x: math.prod(kind.shape) for x, kind in self._kinds.items() if (x[0], x[2:]) == (key[0], key[2:])}
        if q.numel() > _MUCH_LARGER * max(sizes.values(), default=0):
            return None
        return min(sizes, key=lambda other: abs(sizes[other] - q.numel()))


def _count_backward_pass(kind: CallKind, gradient: Tensor, earlier_passes: int) -> None:
    kind.backward_passes += 1
    kind.twice |= torch.is_grad_enabled()
    kind.repeated |= earlier_passes > 0
    kind.gradient_layout = gradient.stride()
