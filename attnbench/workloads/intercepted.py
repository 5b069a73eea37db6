"""What transformers' models and the user's own share: their attention is found by running them."""

import inspect
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from attnbench.attention.backend import Backend, UnavailableError, UnreachableError
from attnbench.attention.check.oracle import Oracle
from attnbench.attention.flops import forward_flops
from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.written_out.in_graphs import left_in_graphs
from attnbench.attention.layout.order import Gathered, upload
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Call, Problem
from attnbench.config.data import DEFAULT_SEQ_LEN, DataSettings
from attnbench.data.batch import Batch, Batches, Split
from attnbench.data.user_batches import OwnBatches, token_lengths
from attnbench.errors import InputError
from attnbench.loop import phases
from attnbench.loop.compile import blocks_in
from attnbench.loop.feed import Served
from attnbench.source_lines import calling_line
from attnbench.user_code import call_with, function_named
from attnbench.workloads.base import AsIs, Unswapped, Work
from attnbench.workloads.flop_count import WITHOUT_A_BACKWARD_PASS
from attnbench.workloads.model import ModelWorkload
from attnbench.workloads.model_state import ModelState, unnoticed
from attnbench.workloads.passes import PASSES_FOR_A_MEAN, ModelPasses, RecordedPass

_VARIES = (
    "The model's work differs from one forward pass to the next. So it has no MFU, and attention's time is that of "
    f"the mean calls in {PASSES_FOR_A_MEAN} passes."
)


class InterceptedWorkload(ModelWorkload):
    may_run_unswapped = False  # if no backend gets its attention, it is timed as it is, in place of an error
    _as_is = False
    _other_scalars: Sequence[int] = ()  # places in the model's output that could also be the loss

    @abstractmethod
    def built_in_batches(self, seed: int, split: Split | None = None) -> Batches: ...

    @abstractmethod
    def documents(self, batch: Batch) -> Lengths | None:
        """What attention keeps apart without being told by the model."""

    @abstractmethod
    def intercept(self, on: bool) -> None:
        """Send the model's attention to the router, or leave it where the model itself sends it."""

    @abstractmethod
    def why_no_call(self) -> str: ...

    @cached_property
    def router(self) -> Router:
        # What a recording notes depends on the backend, which may get a mask or the pattern in it.
        return Router(self.backend, compiled=self.config.compile.enabled, backward=self.backward)

    def batches(self, seed: int, split: Split | None = None) -> Batches:
        if self.config.data.own:
            return self._own_batches(seed, self._measure, split)
        return self.built_in_batches(seed, split)

    def has_validation(self) -> bool:
        data = self.config.data
        return not data.own or "split" in inspect.signature(function_named(data.name, "data")).parameters

    def blocks(self) -> Sequence[nn.Module]:
        if blocks := blocks_in(self.module):
            return blocks
        raise InputError("the model keeps no blocks in a ModuleList or a Sequential", key="compile.scope")

    def problems(self) -> list[Problem]:
        return list(dict.fromkeys(call.problem for call in self._first.calls))

    def use(self, backend: Backend) -> None:
        calls, self._as_is = self._first.calls, isinstance(backend, AsIs)
        self.intercept(not self._as_is)
        if self._as_is:
            return
        self.router.switch(backend)
        if backend.name != Oracle.name:  # the oracle runs eagerly, and without dropout
            for call in calls:
                self.router.learn(call)

    def rehearse(self, batch: Batch) -> None:
        for call in [] if self._as_is else self._passes.mean_counts(batch, varies=self._first.varies):
            self.router.learn(call)

    def calls(self, batch: Batch) -> list[Call]:
        if self._as_is:
            return []
        calls = []
        for call, count in self._passes.mean_counts(batch, varies=self._first.varies).items():
            gathers = isinstance(self.router.backend.order(call.problem, call.lengths), Gathered)
            problem = replace(call.problem, backward=False) if call.frozen else call.problem
            call = replace(call, strides=(), use=call.use.in_another_order()) if gathers else call
            calls.append(replace(call, problem=problem, count=count))
        return calls

    @property
    def needs_second_derivative(self) -> bool:
        return any(call.twice for call in self._first.calls)

    def calls_as_written(self) -> list[Call]:
        return self._first.calls

    def calls_just_served(self) -> dict[Served, list[Call]]:
        if self.config.strategy != "fsdp" or self._as_is:
            return super().calls_just_served()
        # FSDP's ranks could only run the model together, so the first batch's calls get these batches' documents.
        served = {why: self.documents(batch) for why, batch in self.feed.notable().items()}
        calls = list(dict.fromkeys(self._first.calls))
        return {
            why: [
                replace(call, lengths=lengths, strides=())
                if lengths and call.bounds == "documents" and lengths.batching == call.problem.batching
                else replace(call, strides=())
                for call in calls
            ]
            for why, lengths in served.items()
        }

    def record(self, batch: Batch) -> None:
        """Make a forward pass whose attention calls reach the router, and are not computed."""
        self._passes.one(batch)

    def unswapped(self) -> list[Unswapped]:
        return self._first.unswapped

    def notes(self) -> list[str]:
        return ([_VARIES] if self._first.varies else []) + self.notes_on_calls()

    def notes_on_calls(self) -> list[str]:
        lines = ", ".join(dict.fromkeys(map(calling_line, self.router.unfused_as_written)))
        if not lines or self._as_is:
            return []
        return [
            f"As written, SDPA runs its unfused math kernel at {lines}. A redirected call has four dimensions and as "
            "many KV heads as its kernel needs, so every row here can be fused. "
            "attention=as_is times the model as written.",
        ]

    def has_unused_weights(self) -> bool:
        def in_one_step() -> bool:
            self.forward_pass(self.arguments(first.batch)).backward()
            unused = any(x.requires_grad and x.grad is None for x in self.module.parameters())
            self.module.zero_grad()
            return unused

        first = self._first
        with self.uncompiled(), unnoticed(self.module, with_parameters=self.is_users_code):
            return any(in_one_step() for _ in range(PASSES_FOR_A_MEAN if first.varies else 1))

    @contextmanager
    def kept_as_it_is(self) -> Iterator[None]:
        made = {x for x in self.module.parameters() if not is_lazy(x)}
        state = ModelState(self.module, with_parameters=self.is_users_code)
        yield
        # Tables that are only cached stay, which spares a recompile. Lazy layers have to.
        if made == set(self.module.parameters()) and (self._first.keeps_state or state.tensors_have_changed()):
            state.restore()

    def why_no_gradient(self) -> str:
        if not self._other_scalars:
            return super().why_no_gradient()
        others = " and ".join(f"output[{place}]" for place in self._other_scalars)
        return (
            f'The first scalar that it returns was taken for the loss, and {others} is one too. Return {{"loss": ...}}'
        )

    def arguments(self, batch: Batch) -> dict[str, Any]:
        if not self._as_is:
            self.router.begin(self.documents(batch))
        return tree_map_only(Tensor, self._on_device, batch.tensors)  # type: ignore[no-any-return]

    def output(self, arguments: dict[str, Any]) -> Any:
        output = super().output(arguments)
        if left_in_graphs:  # or the row would bear a backend's name, and time the model's own lines
            where, why = left_in_graphs.popitem()
            left_in_graphs.clear()
            raise UnavailableError(
                "unsupported",
                f"compiled, the attention at {where} stays written out, since {why}. "
                "Run it eagerly, or call scaled_dot_product_attention there",
            )
        return output

    def loss_in(self, output: Any) -> Tensor:
        candidates = (
            [output.get("loss")] if isinstance(output, Mapping) else output if isinstance(output, tuple) else [output]
        )
        scalars = [x for x in candidates if isinstance(x, Tensor) and x.numel() == 1]
        if not scalars:
            is_a_tensor = isinstance(output, Tensor)
            got = f"a tensor of shape {list(output.shape)}" if is_a_tensor else f"a {type(output).__name__}"
            raise InputError(
                f'the model must return its loss, alone or under "loss", and it returns {got}. '
                "Does the batch hold its labels?",
                key="model.name",
            )
        return scalars[0]

    def cut(self, batch: Batch) -> Batch:
        rows = {len(x) for x in batch.tensors.values() if isinstance(x, Tensor) and x.ndim}
        # Only if attention agrees that the first dimension is the batch.
        agreed = len(rows | {len(batch.lengths.rows), len(self._first.first_lengths.rows)}) == 1
        fewer = super().cut(batch) if agreed or not self.config.data.own else batch
        if self._first.keeps_state:
            try:
                with unnoticed(self.module):
                    self._passes.one(fewer)
            except Exception:
                return batch  # it remembers something for each row
        return fewer

    def flops(self, lengths: Lengths) -> float | None:
        first = self._first
        shape = [(len(x.rows), x.width) for x in (lengths, first.batch.lengths)]
        if first.other_flops is None or shape[0] != shape[1] or not first.calls:
            return None
        total = first.other_flops * lengths.tokens / lengths.slots
        for call, count in Counter(first.calls).items():
            problem = call.problem
            if "mask" in problem.features or call.bounds in ("cu_seqlens", "mask"):
                return None  # the pairs that count are only known on the device
            weight = WITHOUT_A_BACKWARD_PASS if call.frozen else 1
            total += weight * count * forward_flops(problem, lengths if call.bounds == "documents" else call.lengths)
        return total

    def work(self, steps: int) -> Work:
        work, first = super().work(steps), self._first
        if self.config.data.own and not first.calls and not token_lengths(first.batch.tensors):
            return replace(work, tokens=None, slots=None)  # nothing tells what a token is
        return work

    def _on_device(self, x: Tensor) -> Tensor:
        x = upload(x, self.device)
        return x.to(self.precision.weights) if x.is_floating_point() and self.config.precision == "bf16-true" else x

    @cached_property
    def _first(self) -> RecordedPass:
        seed = self.config.train.seed
        if self.config.data.own:
            source: Batches = self._own_batches(seed, lambda tensors: token_lengths(tensors) or Lengths.fixed(1, 1))
        else:
            source = self.built_in_batches(seed)
        batch = source[0]
        self.swaps_written_out = self.is_users_code and self._passes.swap_written_out(batch)
        recording = self._passes.first(batch)
        if not recording.calls and not (self.may_run_unswapped or isinstance(self.backend, AsIs)):
            raise InputError(self._unreached(recording), key="model.name")
        if self.config.data.own and not token_lengths(recording.batch.tensors):
            queries = recording.first_lengths
            lengths = Lengths.fixed(len(queries.rows), queries.width)
            return replace(recording, batch=Batch(recording.batch.tensors, lengths))
        return recording

    def _unreached(self, recording: RecordedPass) -> str:
        lines = ", ".join(dict.fromkeys(f"{each.event.where} ({each.event.reason})" for each in recording.unswapped))
        return f"no attention call reached a backend, so all rows would tie. {self.why_no_call()}" + (
            f". It has attention at {lines}" if lines else ""
        )

    def require_reachable(self) -> None:
        if not self._first.calls:
            raise UnreachableError("unsupported", self._unreached(self._first))

    def call_for_recording(self, arguments: dict[str, Any]) -> Any:
        return self.entry(**arguments)

    @cached_property
    def _passes(self) -> ModelPasses:
        def forward_pass(arguments: dict[str, Any]) -> None:
            self.loss_in(output := self.call_for_recording(arguments))
            if isinstance(output, tuple):
                self._other_scalars = [n for n, x in enumerate(output) if isinstance(x, Tensor) and x.numel() == 1][1:]

        return ModelPasses(self, self.router, forward_pass)

    def _measure(self, tensors: dict[str, Any]) -> Lengths:
        if lengths := token_lengths(tensors):
            return lengths
        # Tokens are then the queries of the first attention call, in proportion to the first tensor's size.
        here, there = (
            next(x for x in t.values() if isinstance(x, Tensor)) for t in (tensors, self._first.batch.tensors)
        )
        queries = self._first.first_lengths
        rows = len(here) if len(there) == len(queries.rows) else len(queries.rows)
        return Lengths.fixed(rows, max(1, round(queries.slots * here.numel() / there.numel() / rows)))

    def _own_batches(
        self, seed: int, measure: Callable[[dict[str, Any]], Lengths], split: Split | None = None
    ) -> Batches:
        data = self.config.data
        function = function_named(data.name, "data")
        taken = inspect.signature(function).parameters
        offered = {"batch_size": data.rows, "seq_len": data.seq_len, "split": split or "train"}
        for key, default in (("batch_size", DataSettings().rows), ("seq_len", DEFAULT_SEQ_LEN)):
            if offered[key] != default and (key not in taken or key in data.args):
                raise InputError(
                    f"{function.__name__} has no such parameter, or data.args sets it too", key=f"data.{key}"
                )
        arguments = {key: value for key, value in offered.items() if key in taken} | data.args
        return OwnBatches(lambda: call_with(function, arguments, "data"), seed, measure, phases.untimed)
