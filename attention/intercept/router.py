"""Takes attention calls from a model that brings no plan, and finds one for each.

Planning cannot be traced. So a router plans ahead of the forward pass for the calls that it knows of, and inside a
graph only looks them up. A call that it has not met is planned on the spot, which breaks the graph.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, Plan, Planner, repeat_kv
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Pattern
from attnbench.attention.problem import Problem
from attnbench.attention.registry import get_backend

# The pattern, query and KV heads, the two head sizes, dtype and device, and whether the keys are another sequence.
Signature = tuple[Pattern, int, int, int, int, torch.dtype, torch.device, bool]
Shape = tuple[int, int, int]  # rows, queries, keys


@dataclass(frozen=True)
class Call:
    """One that a recording pass met."""

    signature: Signature
    lengths: Lengths
    bounds: Literal["rows", "documents", "offsets"]  # what says where a sequence ends
    strides: tuple[tuple[int, ...], ...]


class Documents:
    """A batch's lengths, with the plans made for them."""

    def __init__(self, lengths: Lengths, plans: list[tuple[Signature, Plan]]) -> None:
        self.lengths, self.shape = lengths, _shape_of(lengths)
        self.plans, self.packed = plans, lengths.batching == "packed"


class Router:
    def __init__(self, backend: Backend, *, compiled: bool = False, backward: bool = True) -> None:
        self.compiled, self.backward = compiled, backward
        self.recorded: list[Call] | None = None
        self.switch(backend)

    def __reduce__(self) -> tuple[Any, ...]:
        # Plans hold closures, and can be made again.
        return _router_for, (self.backend.name,)

    def switch(self, backend: Backend) -> None:
        self.backend = backend
        self.documents: Documents | None = None
        self._for_rows: list[tuple[Signature, Shape | None, Plan]] = []
        self._for_offsets: list[tuple[Signature, Plan]] = []
        self._on_documents: list[Signature] = []
        self._latest_offsets: tuple[Tensor, Lengths] | None = None
        self._planner = Planner(backend)

    def begin(self, lengths: Lengths | None) -> None:
        """Before a forward pass. None is for rows without padding or packing."""
        self.documents = None if lengths is None else self.documents_of(lengths)

    @torch.compiler.disable(reason="attention is planned on the host for each batch's lengths")  # type: ignore[untyped-decorator]
    def documents_of(self, lengths: Lengths) -> Documents | None:
        if lengths.batching == "fixed":
            return None
        return Documents(lengths, [(signature, self._plan(signature, lengths)) for signature in self._on_documents])

    @contextmanager
    def recording(self) -> Iterator[list[Call]]:
        """Calls are noted, and answered with a stand-in of the right shape."""
        calls: list[Call] = []
        self.recorded = calls
        try:
            yield calls
        finally:
            self.recorded = None

    def learn(self, call: Call) -> None:
        signature = call.signature
        if call.bounds == "documents":
            self._on_documents += [signature] * (signature not in self._on_documents)
            return
        plan = self._plan(signature, call.lengths)
        if call.bounds == "offsets":
            self._for_offsets += [(signature, plan)] * (_find(self._for_offsets, signature) is None)
            return
        shape = None if self.backend.fits_any_shape(plan) else _shape_of(call.lengths)
        if (signature, shape) not in [entry[:2] for entry in self._for_rows]:
            self._for_rows.append((signature, shape, plan))

    def problem(self, signature: Signature, lengths: Lengths) -> Problem:
        return Problem(*signature[:7], lengths.batching, signature[7], self.backward, self.compiled)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        pattern: Pattern,
        *,
        bias: Tensor | None = None,
        mask: Tensor | None = None,
        documents: Documents | None = None,
    ) -> Tensor:
        q, k, v = _autocast(q), _autocast(k), _autocast(v)
        signature, shape = _signature(q, k, v, pattern), (q.shape[0], q.shape[1], k.shape[1])
        if documents is not None and documents.shape != shape:
            raise ValueError(f"the batch has {documents.shape} rows, queries and keys, but attention gets {shape}")
        if self.recorded is not None:
            if documents is None:
                return self._note(q, k, v, signature, Lengths.fixed(*shape), "rows")
            return self._note(q, k, v, signature, documents.lengths, "documents")
        plan = self._known(signature, shape) if documents is None else _find(documents.plans, signature)
        if plan is None:
            plan = self._plan_now(signature, shape, documents)
        order = plan.order
        return order.leave(self.backend.call(order.enter(q), order.enter(k), order.enter(v), plan.bind(bias, mask)))

    def attend_between(
        self, q: Tensor, k: Tensor, v: Tensor, pattern: Pattern, offsets: Tensor, longest: int
    ) -> Tensor:
        """One row, whose documents only the device knows: they lie between `offsets`."""
        signature = _signature(q, k, v, pattern)
        if self.recorded is not None:
            return self._note(q, k, v, signature, self._read_back(offsets, q.shape[1]), "offsets")
        plan = _find(self._for_offsets, signature)
        if plan is not None:
            plan = self.backend.with_offsets(plan, offsets, longest)
        if plan is None:
            plan = self._plan_from_offsets(signature, offsets, q.shape[1])
        return self.backend.call(q, k, v, plan)

    def _known(self, signature: Signature, shape: Shape) -> Plan | None:
        for known, known_shape, plan in self._for_rows:
            if known == signature and known_shape is None:
                return replace(plan, max_length=shape[1])
            if known == signature and known_shape == shape:
                return plan
        return None

    def _note(self, q: Tensor, k: Tensor, v: Tensor, signature: Signature, lengths: Lengths, bounds: Any) -> Tensor:
        assert self.recorded is not None
        self.recorded.append(Call(signature, lengths, bounds, (q.stride(), k.stride(), v.stride())))
        return repeat_kv(v[:, :1], q.shape[2]).expand(-1, q.shape[1], -1, -1).contiguous()

    @torch.compiler.disable(reason="attention is planned on the host for a shape or a pattern that is new")  # type: ignore[untyped-decorator]
    def _plan_now(self, signature: Signature, shape: Shape, documents: Documents | None) -> Plan:
        if documents is not None:
            self.learn(Call(signature, documents.lengths, "documents", ()))
            documents.plans.append((signature, self._plan(signature, documents.lengths)))
            return documents.plans[-1][1]
        # Only a first shape is kept, since each entry makes compiled code start again.
        if all(known != signature for known, _, _ in self._for_rows):
            self.learn(Call(signature, Lengths.fixed(*shape), "rows", ()))
        return self._plan(signature, Lengths.fixed(*shape))

    @torch.compiler.disable(reason="this backend plans on the host, so cu_seqlens is read back from the device")  # type: ignore[untyped-decorator]
    def _plan_from_offsets(self, signature: Signature, offsets: Tensor, width: int) -> Plan:
        return self._plan(signature, self._read_back(offsets, width))

    def _read_back(self, offsets: Tensor, width: int) -> Lengths:
        """Once a forward pass, where all layers share one tensor."""
        if self._latest_offsets is None or self._latest_offsets[0] is not offsets:
            self._latest_offsets = offsets, Lengths.packed([offsets.cpu().diff().tolist()], width)
        return self._latest_offsets[1]

    def _plan(self, signature: Signature, lengths: Lengths) -> Plan:
        return self._planner(self.problem(signature, lengths), lengths)


def _shape_of(lengths: Lengths) -> Shape:
    return len(lengths.rows), lengths.width, lengths.keys


def _router_for(backend: str) -> Router:
    return Router(get_backend(backend))


def _find(plans: list[tuple[Signature, Plan]], signature: Signature) -> Plan | None:
    # Compared one by one, since sizes can be symbols in a graph, and those have no hash.
    for known, plan in plans:
        if known == signature:
            return plan
    return None


def _signature(q: Tensor, k: Tensor, v: Tensor, pattern: Pattern) -> Signature:
    cross = False
    if q.shape[1] != k.shape[1]:  # a branch, since in a graph even bool() of a symbol is a symbol
        cross = True
    return pattern, q.shape[2], k.shape[2], q.shape[3], v.shape[3], q.dtype, q.device, cross


def _autocast(x: Tensor) -> Tensor:
    """As SDPA does: rotary embeddings often leave q and k in fp32."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def attend_with_tensor(
    router: Router,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    causal: bool,
    scale: float | None,
    dropout: float,
    window: int | None = None,
    bias: Tensor | None = None,
    documents: Documents | None = None,
) -> Tensor:
    if mask is not None and mask.dtype != torch.bool:
        bias, mask = mask if bias is None else bias + mask, None
    kind: Literal["dense", "constant"] | None = None
    if bias is not None:
        kind = "dense" if bias.requires_grad else "constant"
    pattern = Pattern(causal=causal, window=window, masked=mask is not None, bias=kind, scale=scale, dropout=dropout)
    return router.attend(q, k, v, pattern, bias=bias, mask=mask, documents=documents)
