"""Serves the attention calls of a model that brings no plan, by finding or making a plan for each.

One call, `router.attend(q, k, v, Pattern(causal=True))`, with [batch, tokens, heads, head_dim] tensors:
1. The pattern, head counts, dtype and device make its `Signature`.
2. Under `recording()`, the call is only noted, and gets a dummy result. `learn` then plans for each noted call, and
   `begin` plans again for each batch's documents.
3. Otherwise its plan is looked up by signature. Dynamo can trace that, but it cannot trace planning.
4. A call without a plan is planned on the spot, which breaks the graph. After `plan_while_tracing()` it is planned
   from inside Dynamo, which then traces again.
5. The plan's backend computes the result.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from traceback import StackSummary
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true

from attnbench.attention.backend import (
    Backend,
    Plan,
    Planner,
    UnavailableError,
    attend,
    attend_in_order,
    differ,
    repeat_kv,
)
from attnbench.attention.compat import (
    RestartAnalysis,
    comptime,
    inside_torch_func,
    unset_fake_temporarily,
    without_dispatch_modes,
)
from attnbench.attention.intercept.blind_queries import has_blind_queries
from attnbench.attention.intercept.gradients import is_outside_training, when_differentiated
from attnbench.attention.intercept.kept_plans import KeptPlans, Shape, Signature
from attnbench.attention.intercept.key_bounds import require_the_same_bounds
from attnbench.attention.intercept.left_calls import LeftCalls
from attnbench.attention.intercept.mask_reading import HIDDEN, MaskReader, read_mask
from attnbench.attention.intercept.schedules import Numbers, without_numbers
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import Bounds, Call, Problem, Use
from attnbench.attention.registry import get_backend

_PATTERN_FIELDS = tuple(field.name for field in dataclasses.fields(Pattern))
_READINGS_IN_VAIN = 8
_UNDER_TORCH_FUNC = "attention is called inside a transform of torch.func, such as vmap or jvp, and cannot be checked"


class BatchPlans:
    """A batch's lengths, with the plans made for them."""

    def __init__(self, lengths: Lengths) -> None:
        self.lengths, self.shape = lengths, _shape_of(lengths)
        self.plans, self.packed = KeptPlans(), lengths.batching == "packed"


class Router:
    def __init__(self, backend: Backend, *, compiled: bool = False, backward: bool = True) -> None:
        self.compiled, self.backward = compiled, backward
        self.recorded: list[Call] | None = None
        self.unfused_as_written: list[StackSummary] = []  # recorded SDPA calls that only redirection makes fused
        self.number: int | None = None  # set by `plan_while_tracing`
        self.left: LeftCalls | None = None  # only a script has an attention of its own to go back to
        self.switch(backend)

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans hold closures, and can be made again.
        return _router_for, (self.backend.choice,)

    def stop(self, error: UnavailableError) -> NoReturn:
        """Refuse what a model does with a call's result, after the call is over."""
        raise error from None

    def switch(self, backend: Backend) -> None:
        self.backend = backend
        self.read_mask, self._has_used_a_reading = MaskReader(read_mask), False
        self.has_blind_queries = MaskReader(has_blind_queries)
        self.documents: BatchPlans | None = None
        self._for_rows, self._for_cu_seqlens = KeptPlans(), KeptPlans()
        self._on_documents: list[Signature] = []
        self._latest_cu_seqlens: tuple[Tensor, int, Lengths] | None = None
        self._planner = Planner(backend)
        self._numbers: defaultdict[Signature, Numbers] = defaultdict(Numbers)
        # All layers of a pass ask for the same plan, so the latest answers are kept.
        self._widened: dict[int, Plan] = {}
        self._as_read: dict[Signature, tuple[Signature, Lengths, Plan]] = {}
        self._accepts: dict[Problem, bool] = {}
        self._planned: dict[tuple[Problem, str], Call] = {}  # the last call, and the one with the longest document

    def plan_while_tracing(self) -> None:
        """Plan new calls from inside Dynamo, for code that is compiled before any pass could record them."""
        self.number = len(_routers)
        _routers.append(self)

    def calls_planned(self) -> list[Call]:
        """Each problem that has been served, whatever its numbers: its last call, and its longest document's."""
        return list(dict.fromkeys(self._planned.values()))

    def begin(self, lengths: Lengths | None) -> None:
        """Plan for the next forward pass. `lengths` is None for rows without padding or packing."""
        self._latest_cu_seqlens = None
        self.documents = None if lengths is None else self.documents_of(lengths)

    @torch.compiler.disable(reason="attention is planned on the host for each batch's lengths")  # type: ignore[untyped-decorator]
    def documents_of(self, lengths: Lengths) -> BatchPlans | None:
        if lengths.of_keys.batching == "fixed":
            return None
        documents = BatchPlans(lengths)
        for signature in [] if lengths.key_lengths else self._on_documents:
            documents.plans.add(signature, self._plan(signature, lengths))
        return documents

    @contextmanager
    def recording(self) -> Iterator[list[Call]]:
        """Calls are noted, and answered with a stand-in of the right shape."""
        calls: list[Call] = []
        self.recorded = calls
        try:
            yield calls
        finally:
            self.recorded = None

    def amend_recorded(self, since: int, **fields: Any) -> None:
        """Add what only a stand-in knows to the calls that it has just made."""
        assert self.recorded is not None
        self.recorded[since:] = [replace(call, **fields) for call in self.recorded[since:]]

    def learn(self, call: Call) -> None:
        """Plan ahead for a call, so that a graph finds its plan."""
        if call.bounds != "mask":  # those are planned outside the graph
            self._learn(Signature.of(call.problem), call.lengths, call.bounds)

    def _learn(self, signature: Signature, lengths: Lengths, bounds: Bounds) -> None:
        if bounds == "documents":
            if signature not in self._on_documents and not lengths.key_lengths:
                self._on_documents.append(signature)
            return
        plan = self._plan(signature, lengths)
        if bounds == "cu_seqlens":
            if not self._for_cu_seqlens.has(signature):
                self._for_cu_seqlens.add(signature, plan)
            return
        shape = None if plan.backend.fits_any_shape(plan) else _shape_of(lengths)
        if self._for_rows.find(signature, shape) is None:
            self._for_rows.add(signature, plan, shape)

    def _problem(self, signature: Signature, lengths: Lengths) -> Problem:
        batch: dict[str, Any] = {"batching": lengths.batching, "padded_keys": lengths.key_lengths is not None}
        return Problem(**signature._asdict() | batch, backward=self.backward, compiled=self.compiled)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pattern: Pattern,
        *,
        documents: BatchPlans | None = None,
        **operands: Any,
    ) -> Tensor:
        q, k, v = autocast_input(q), autocast_input(k), autocast_input(v)
        signature, shape = _signature(q, k, v, pattern), (q.shape[0], q.shape[1], k.shape[1])
        if documents is not None and documents.shape != shape:
            raise ValueError(f"the batch has {documents.shape} rows, queries and keys, but attention gets {shape}")
        if self.recorded is not None:
            if documents is None:
                return self._note(q, k, v, signature, Lengths.fixed(*shape), "rows", operands)
            return self._note(q, k, v, signature, documents.lengths, "documents", operands)
        if self.number is not None and documents is None and torch.compiler.is_compiling():
            _plan_at_trace_time(self.number, q, k, v, pattern, "rows")
        if torch.compiler.is_compiling():
            return self._attend_by_rows(q, k, v, signature, shape, documents, operands)
        run = partial(self._attend_by_rows, q, k, v, signature, shape, documents, operands)
        return self.watch((q, k, v), signature, partial(_lengths_of, shape, documents), run)

    def _attend_by_rows(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        signature: Signature,
        shape: Shape,
        documents: BatchPlans | None,
        operands: dict[str, Any],
    ) -> Tensor:
        plan = self._known(signature, shape, documents)
        if plan is None:
            plan = self._plan_now(signature, shape, documents)
        return attend_in_order(q, k, v, plan, **operands)

    def watch(
        self, qkv: tuple[Tensor, ...], signature: Signature, lengths: Callable[[], Lengths], run: Callable[[], Tensor]
    ) -> Tensor:
        """Make an eager call. A subclass can look at it first; asking for its lengths may wait for the device."""
        return run()

    def watch_graph(self, signature: Signature, lengths: Lengths, *, is_dynamic: bool) -> None:
        """A subclass can look at a call that is being compiled. A dynamic graph takes other lengths too."""

    def watch_numbers(self, call: Call) -> None:
        """A subclass can look at a call that is like an earlier one, but for its scale, dropout or cap."""

    def reads_masks(self, device: torch.device) -> bool:
        """Whether to look for a pattern in mask tensors, which takes time and breaks a graph."""
        if not self.backend.may_get_patterns:
            return False
        if not self.takes_masks(device):
            return True
        if self.compiled or torch.compiler.is_compiling():
            return False
        return self._has_used_a_reading or self.read_mask.readings < _READINGS_IN_VAIN

    def takes_masks(self, device: torch.device) -> bool:
        return "mask" in self.backend.limits.supports.get(device.type, ())

    def prefers_pattern(self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, lengths: Lengths) -> bool:
        """Whether the backend is better served by this reading of a mask than by the tensor."""
        if not self.takes_masks(q.device):
            return True  # if it cannot do the pattern either, that is the refusal which helps
        problem = self._problem(without_numbers(_signature(q, k, v, pattern)), lengths)
        if problem not in self._accepts:
            try:
                self.backend.require(problem)
                self._accepts[problem] = self.backend.wants_pattern(problem)
            except UnavailableError:
                self._accepts[problem] = False
        return self._accepts[problem]

    def attend_as_read(
        self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, lengths: Lengths, **operands: Any
    ) -> Tensor:
        """Attend with the pattern and lengths that were read off a mask. This cannot be traced."""
        signature, self._has_used_a_reading = _signature(q, k, v, pattern), True
        if self.recorded is not None:
            return self._note(q, k, v, signature, lengths, "mask", operands)

        def run() -> Tensor:
            latest = self._as_read.get(alike := without_numbers(signature))
            if latest is None or latest[1] is not lengths or latest[0] != signature:
                latest = self._as_read[alike] = signature, lengths, self._plan(signature, lengths)
            return attend_in_order(q, k, v, latest[2], **operands)

        return self.watch((q, k, v), signature, lambda: lengths, run)

    def attend_between(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pattern: Pattern,
        cu_seqlens: Tensor,
        max_seqlen: int,
        cu_seqlens_k: Tensor | None = None,
        **operands: Any,
    ) -> Tensor:
        """Attend within the documents of one row. They lie between `cu_seqlens`, which is on the device."""
        require_the_same_bounds(q, k, cu_seqlens, cu_seqlens if cu_seqlens_k is None else cu_seqlens_k)
        signature = _signature(q, k, v, pattern)
        if self.recorded is not None:
            return self._note(q, k, v, signature, self._read_back(cu_seqlens, q.shape[1]), "cu_seqlens", operands)
        if torch.compiler.is_compiling():
            if self.number is not None:
                _plan_at_trace_time(self.number, q, k, v, pattern, "cu_seqlens")
            return self._attend_between(q, k, v, signature, cu_seqlens, max_seqlen, operands)
        run = partial(self._attend_between, q, k, v, signature, cu_seqlens, max_seqlen, operands)
        return self.watch((q, k, v), signature, partial(self._read_back, cu_seqlens, q.shape[1]), run)

    def _attend_between(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        signature: Signature,
        cu_seqlens: Tensor,
        max_seqlen: int,
        operands: dict[str, Any],
    ) -> Tensor:
        kept = self._for_cu_seqlens.find(signature)
        plan = None if kept is None else kept.plan.backend.with_cu_seqlens(kept.plan, cu_seqlens, max_seqlen)
        if plan is None:
            plan = self._plan_from_cu_seqlens(signature, cu_seqlens, q.shape[1])
        return attend(q, k, v, plan, **operands)

    def _known(self, signature: Signature, shape: Shape, documents: BatchPlans | None) -> Plan | None:
        kept = self._for_rows.find(signature, shape) if documents is None else documents.plans.find(signature)
        if kept is None:
            return None
        return self._as_wide_as(kept.plan, shape[1]) if documents is None and kept.shape is None else kept.plan

    def _as_wide_as(self, plan: Plan, width: int) -> Plan:
        if torch.compiler.is_compiling():  # where the width can be a symbol
            # Tracing `replace` adds hundreds of guards, which each step pays for.
            return plan if statically_known_true(plan.width == width) else replace(plan, width=width, max_seqlen=width)
        if (widened := self._widened.get(id(plan), plan)).width != width:
            widened = self._widened[id(plan)] = replace(plan, width=width, max_seqlen=width)
        return widened

    def _note(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        signature: Signature,
        lengths: Lengths,
        bounds: Bounds,
        operands: dict[str, Any],
    ) -> Tensor:
        """Record a call. Its result has the right shape and depends on the right tensors, but is not attention."""
        assert self.recorded is not None
        if inside_torch_func():
            raise UnavailableError("unsupported", _UNDER_TORCH_FUNC)
        calls, number = self.recorded, len(self.recorded)
        visible = _visible_share(signature.pattern, operands) if bounds == "rows" else None
        problem, strides = self._problem(signature, lengths), (q.stride(), k.stride(), v.stride())
        frozen, use = problem.backward and _is_frozen(q, k, v, problem.pattern), Use.of(q, k, v)
        calls.append(Call(problem, lengths, strides, bounds=bounds, frozen=frozen, use=use, visible_share=visible))
        if problem.backward and not frozen and not v.requires_grad:  # or the next layer could seem frozen
            v = v.detach().requires_grad_()
        trained = [x for x in (q, k, *operands.values()) if isinstance(x, Tensor) and x.requires_grad]
        zero = sum(x[None][:0].sum() for x in trained)
        output = repeat_kv(v[:, :1] + zero, q.shape[2]).expand(-1, q.shape[1], -1, -1).contiguous()

        def note_backward_pass(gradient: Tensor, earlier_passes: int) -> None:
            call = calls[number]
            use, twice = call.use.after(gradient, earlier_passes), call.twice or torch.is_grad_enabled()
            calls[number] = replace(call, use=use, twice=twice)

        when_differentiated(output, note_backward_pass)
        return output

    @torch.compiler.disable(reason="attention is planned on the host for a shape or a pattern that is new")  # type: ignore[untyped-decorator]
    def _plan_now(self, signature: Signature, shape: Shape, documents: BatchPlans | None) -> Plan:
        is_lasting = self._numbers[without_numbers(signature)].will_come_again(signature)
        if documents is not None:
            if is_lasting:
                self._learn(signature, documents.lengths, "documents")
            documents.plans.add(signature, plan := self._plan(signature, documents.lengths))
            return plan
        # Only a first shape is kept, since a training can have any number of them.
        if is_lasting and not self._for_rows.has(signature):
            self._learn(signature, Lengths.fixed(*shape), "rows")
        return self._plan(signature, Lengths.fixed(*shape))

    @torch.compiler.disable(reason="this backend plans on the host, so cu_seqlens is read back from the device")  # type: ignore[untyped-decorator]
    def _plan_from_cu_seqlens(self, signature: Signature, cu_seqlens: Tensor, width: int) -> Plan:
        return self._plan(signature, self._read_back(cu_seqlens, width))

    def _read_back(self, cu_seqlens: Tensor, width: int) -> Lengths:
        """Copy cu_seqlens to the host: once a forward pass, where all layers share one tensor."""
        latest = self._latest_cu_seqlens
        # A model may fill one buffer again and again. torch counts such writes, but not NumPy's, nor in inference mode.
        counted = cu_seqlens.is_cuda and not cu_seqlens.is_inference()
        if latest and counted and latest[0] is cu_seqlens and latest[1] == cu_seqlens._version:
            return latest[2]
        bounds = cu_seqlens.cpu()
        # The kernels skip tokens before the first bound. As a document of their own, no other token sees them.
        skipped = [int(bounds[0])] if bounds[0] else []
        lengths = Lengths.packed([skipped + bounds.diff().tolist()], width)
        self._latest_cu_seqlens = (cu_seqlens, cu_seqlens._version, lengths) if counted else None
        return lengths

    def _plan(self, signature: Signature, lengths: Lengths) -> Plan:
        problem = self._problem(signature, lengths)
        plan = self._planner(problem, lengths)
        call, alike = Call(problem, lengths), self._problem(without_numbers(signature), lengths)
        longest = self._planned.get((alike, "longest"), call)
        self._planned[alike, "longest"] = max(call, longest, key=lambda x: max(x.lengths.documents, default=0))
        self._planned[alike, "last"] = call
        if self._numbers[without_numbers(signature)].add(signature):
            self.watch_numbers(call)
        return plan


_routers: list[Router] = []  # Dynamo hands a callback constants, and no objects


def _as_a_constant(value: Any) -> Any:
    """Under `dynamic=True`, Dynamo makes a symbol of each number that it reads from an object or a default."""
    return guard_scalar(value) if isinstance(value, int | float) else value


def _plan_at_trace_time(number: int, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, bounds: Bounds) -> None:
    number = _as_a_constant(number)
    fields = tuple(_as_a_constant(getattr(pattern, name)) for name in _PATTERN_FIELDS)  # noqa: F841 (for the callback)
    comptime(_plan_and_restart)


def _plan_and_restart(context: Any) -> None:
    """Runs inside Dynamo, in the frame of `_plan_at_trace_time`. It plans a new call and restarts the trace."""
    router, fields = _routers[context.get_local("number").as_python_constant()], context.get_local("fields")
    if not fields.is_python_constant():
        return
    pattern = Pattern(**dict(zip(_PATTERN_FIELDS, fields.as_python_constant(), strict=True)))
    q, *_ = tensors = [context.get_local(name).as_fake() for name in "qkv"]
    # A size that is a symbol is read without a guard. The plan for it serves the graph if it fits any shape.
    sizes = [[size.node.hint if isinstance(size, torch.SymInt) else size for size in x.shape] for x in tensors]
    if any(size is None for shape in sizes for size in shape):
        return
    (rows, queries, heads, qk_dim), (_, keys, kv_heads, _), (*_, v_dim) = sizes
    signature = Signature(pattern, heads, kv_heads, qk_dim, v_dim, q.dtype, q.device, queries != keys)
    bounds = context.get_local("bounds").as_python_constant()
    known, lengths = router._for_rows.find(signature, (rows, queries, keys)), Lengths.fixed(rows, queries, keys)
    if bounds == "cu_seqlens":  # a graph does not show its documents, and brings them to the plan in each call
        known = router._for_cu_seqlens.find(signature)
        lengths = Lengths.two_documents(queries)
    if known is None:
        with unset_fake_temporarily():
            problem = router._problem(signature, lengths)
            if not (router.left and router.left.marks_the_graph(context, router.backend, problem)):
                router._learn(signature, lengths, bounds)
        raise RestartAnalysis(restart_reason="attention has been planned for a new call")
    router.watch_graph(signature, lengths, is_dynamic=isinstance(q.shape[1], torch.SymInt))


def _is_frozen(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> bool:
    if torch.is_grad_enabled():
        return not any(x.requires_grad for x in (q, k, v)) and not any(each.trained for each in pattern.operands)
    return is_outside_training()


def _visible_share(pattern: Pattern, operands: dict[str, Any]) -> float | None:
    mask = operands.get("bias" if pattern.bias == "constant" else "mask")
    if not isinstance(mask, Tensor):
        return None
    with without_dispatch_modes(), torch.no_grad():
        return int((mask if mask.dtype == torch.bool else mask > HIDDEN).count_nonzero()) / mask.numel()


def _lengths_of(shape: Shape, documents: BatchPlans | None) -> Lengths:
    return Lengths.fixed(*shape) if documents is None else documents.lengths


def _shape_of(lengths: Lengths) -> Shape:
    return len(lengths.rows), lengths.width, lengths.keys


def _router_for(backend: str | dict[str, str]) -> Router:
    return Router(get_backend(backend))


def _signature(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Signature:
    cross = differ(q.shape[1], k.shape[1])
    return Signature(pattern, q.shape[2], k.shape[2], q.shape[3], v.shape[3], q.dtype, q.device, cross)


_kept_pattern = lru_cache(maxsize=64, typed=True)(Pattern)


def pattern_of_call(**fields: Any) -> Pattern:
    """Make a call's Pattern. A value that only its library takes, such as a negative scale, is `unsupported`."""
    try:
        is_traced = torch.compiler.is_compiling()
        return Pattern(**fields) if is_traced else _kept_pattern(**fields)
    except ValueError as error:
        raise UnavailableError("unsupported", f"no backend is given the model's call, since {error}") from None


def autocast_input(x: Tensor) -> Tensor:
    """Cast an input as SDPA does under autocast. Rotary embeddings often leave q and k in fp32."""
    kind = "cuda" if x.is_cuda else x.device.type  # the first is ten times as quick
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) and x.dtype != torch.float64 else x
