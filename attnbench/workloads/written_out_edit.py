"""Writes the call to SDPA that could replace attention that is written out, in the code's own names and layout."""

import ast
import linecache
import math
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile, permutations
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from attnbench.attention.intercept.written_out.chain import Plus, PlusProduct, Times, TimesTensor
from attnbench.attention.intercept.written_out.follower import Operation
from attnbench.attention.intercept.written_out.fusing import Fused
from attnbench.attention.intercept.written_out.rewriting import Position
from attnbench.results.record import WrittenOut
from attnbench.source_lines import calling_line

Named = tuple[str, Tensor]  # an expression, and its value
Argument = tuple[str | None, str | None]  # its text, and a remark on it
NO_DROPOUT_IN_EVALUATION = "pass no dropout in evaluation"
# Not q, k and v: the code may well have those, with other values, and the call would then run and be wrong.
_PLACEHOLDERS = ("sdpa_q", "sdpa_k", "sdpa_v")
_LAYOUT = "[batch, heads, tokens, channels]"


def _nodes_of(file: str) -> Iterator[ast.AST]:
    return ast.walk(ast.parse("".join(linecache.getlines(file))))


def operands_at(position: Position, operation: Operation) -> list[Named]:
    """Pair the tensors of a product with their expressions."""
    for node in _nodes_of(position.file):
        if (getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)) != (position.line, position.column):
            continue
        if isinstance(node, ast.BinOp) and position.is_operator and isinstance(node.op, ast.MatMult):
            return list(_paired([node.left, node.right], operation))
        if isinstance(node, ast.Call) and not position.is_operator:
            is_method = isinstance(node.func, ast.Attribute) and len(operation.arguments) == len(node.args) + 1
            return list(_paired([node.func.value, *node.args] if is_method else node.args, operation))  # type: ignore[attr-defined]
    return []


def _paired(nodes: list[ast.expr], operation: Operation) -> Iterator[Named]:
    for node, value in zip(nodes, operation.arguments, strict=False):
        if isinstance(value, Tensor):
            yield f"({ast.unparse(node)})" if isinstance(node, ast.BinOp | ast.UnaryOp) else ast.unparse(node), value


class Settings(NamedTuple):
    """What SDPA needs for one call, beside q, k and v."""

    is_trained: bool
    has_one_key: bool  # it is causal and not causal alike
    mask: torch.dtype | None
    has_bias: bool
    scales_the_sum: bool  # SDPA scales only the product, and adds to it afterwards
    fills_with_a_number: bool
    causal: bool
    scale: float | None  # None if it is SDPA's default
    softcap: float | None
    dropout: float
    gqa: bool

    @classmethod
    def of(cls, found: Fused, *, is_trained: bool) -> "Settings":
        q, k, _, mask, bias, causal, scale, softcap, dropout = found.arguments
        from_the_first_sum = dropwhile(lambda term: not isinstance(term, Plus), found.terms)
        return cls(
            is_trained=is_trained,
            has_one_key=k.shape[2] == 1,
            mask=None if mask is None else mask.dtype,
            has_bias=bias is not None,
            scales_the_sum=any(isinstance(term, Times | TimesTensor) for term in from_the_first_sum),
            fills_with_a_number=found.fills_with_a_number,
            causal=causal,
            scale=None if math.isclose(scale, q.shape[3] ** -0.5) else scale,
            softcap=softcap,
            dropout=dropout,
            gqa=k.shape[1] != q.shape[1],
        )


@dataclass(frozen=True)
class Edit:
    """The place, and its names for q, k and v. Its calls can differ, as an encoder's, a decoder's and sampling's do."""

    where: str
    last_line: int | None = None
    operands: Sequence[str] = ()  # none inside nn.MultiheadAttention
    after: str = ""  # what gives the result the code's layout
    remarks: Sequence[str] = ()  # on the operands and the result
    is_in_a_module: bool = False

    def for_all_of(self, calls: Collection[Settings]) -> WrittenOut:
        if not self.operands:
            return WrittenOut(where=self.where, call="attention(query, key, value, ..., need_weights=False)")
        words, remarks = list(self.operands), list(self.remarks)
        for argument, remark in (_mask(calls), _dropout(calls, self.is_in_a_module), _scale(calls)):
            words += [argument] if argument else []
            remarks += [remark] if remark else []
        words += ["enable_gqa=True"] if any(call.gqa for call in calls) else []
        if softcap := max(call.softcap or 0 for call in calls):
            remarks.append(f"but SDPA lacks the cap of {softcap:g}, which flash-attn takes as `softcap`")
        comment = f"  # {'; '.join(remarks)}" if remarks else ""
        call = f"F.scaled_dot_product_attention({', '.join(words)}){self.after}{comment}"
        return WrittenOut(where=self.where, last_line=self.last_line, call=call)


def edit_for(
    found: Fused, first: Position, operands: list[Named], second: Position, frame: FrameType, operation: Operation
) -> Edit:
    """`operands` are the first product's. The frame and the operation are the second's, whose result the call gives."""
    if frame.f_code.co_name == "multi_head_attention_forward":
        return Edit(calling_line())
    is_above = first.file == second.file and frame.f_code.co_firstlineno <= first.line <= second.line
    is_in_one_call = is_above and first != second  # a helper can take both products at one position
    known = [(name, x) for name, x in frame.f_locals.items() if type(x) is Tensor]
    known += (_not_assigned_anew(operands, first, second) if is_in_one_call else []) + operands_at(second, operation)
    views = [_view_among(known, x) for x in found.arguments[:3]]
    remarks = []
    if first == second or not (is_in_one_call or all(views)):  # it belongs in a caller, which has other names
        views = [None] * 3
    elif not is_in_one_call:
        remarks.append(f"write it at {Path(second.file).name}:{second.line}")
    remarks += _on_placeholders([name for name, view in zip(_PLACEHOLDERS, views, strict=True) if not view], found)
    q, _, v = found.arguments[:3]
    output = torch.empty(*q.shape[:3], v.shape[3], dtype=q.dtype, device="meta")
    if (after := _view_among([("", output)], found.restore(output))) is None:
        remarks.append(f"the result is {_LAYOUT}, so give it the second product's axes")
    return Edit(
        where=f"{Path(first.file).name}:{first.line}",
        last_line=second.line if is_in_one_call and first.line < second.line else None,
        operands=[view or name for view, name in zip(views, _PLACEHOLDERS, strict=True)],
        after=after or "",
        remarks=remarks,
        is_in_a_module=isinstance(frame.f_locals.get("self"), torch.nn.Module),
    )


def _not_assigned_anew(operands: list[Named], first: Position, second: Position) -> list[Named]:
    """The call stands where the second product does, and there a name may have another value."""
    names = (x for x in _nodes_of(first.file) if isinstance(x, ast.Name) and first.line < x.lineno < second.line)
    assigned = {x.id for x in names if not isinstance(x.ctx, ast.Load)}
    return [(text, x) for text, x in operands if assigned.isdisjoint(re.findall(r"(?<![.\w])\w+", text))]


def _on_placeholders(missing: list[str], found: Fused) -> list[str]:
    """Say how to make the operands that the code has no name for."""
    if not missing:
        return []
    remarks = [f"for {' and '.join(missing)}, pass what goes into the product, as {_LAYOUT}"]
    if any(isinstance(term, PlusProduct) for term in found.terms):
        remarks.append("append the added product's factors to the channels, so that one product gives the sum")
    if any(isinstance(term, TimesTensor) for term in found.terms):
        remarks.append("scale the queries by the tensor that scales the scores")
    if math.prod(term.factor for term in found.terms if isinstance(term, Times)) < 0:
        remarks.append("negate the queries, since the scores are negated")
    return remarks


def _mask(calls: Collection[Settings]) -> Argument:
    with_a_tensor = [call for call in calls if call.mask is not None or call.has_bias]
    if not with_a_tensor:
        causal = {call.causal for call in calls if not call.has_one_key}
        if len(causal) > 1:
            return "is_causal=is_causal", "is_causal is True only for the calls that hide later keys"
        return "is_causal=True" if any(causal) else None, None
    if all(call.mask == torch.bool and not call.has_bias for call in with_a_tensor):
        name, remark = "seen", "seen is True where a key counts"
    else:
        hides_keys = any(call.mask is not None or call.causal for call in calls)
        name, remark = "added", "added is all that the scores get"
        remark += ", times the factors that follow" * any(call.scales_the_sum for call in calls)
        remark += ", with -inf for a hidden key" * hides_keys
    if any(call.fills_with_a_number for call in with_a_tensor):
        remark += "; a query that sees no key then gets zeros, and not the mean of v"
    return f"attn_mask={name}", remark


def _dropout(calls: Collection[Settings], is_in_a_module: bool) -> Argument:
    """SDPA does not know of eval mode. A call without gradients and without dropout is taken to be in it."""
    rates = sorted({call.dropout for call in calls if call.is_trained or call.dropout})
    if not any(rates):
        return None, None
    if len(rates) > 1:
        return "dropout_p=rate", f"rate is each call's own, from {rates[0]:g} to {rates[-1]:g}, and 0 in evaluation"
    if is_in_a_module:
        return f"dropout_p={rates[0]:g} if self.training else 0.0", None
    return f"dropout_p={rates[0]:g}", NO_DROPOUT_IN_EVALUATION


def _scale(calls: Collection[Settings]) -> Argument:
    scale, *others = {call.scale for call in calls}
    if others:
        return "scale=factor", "factor is what each call multiplies its scores by"
    return None if scale is None else f"scale={scale:.8g}", None


def _view_among(known: Iterable[Named], wanted: Tensor) -> str | None:
    """Give the shortest expression for `wanted`, if it is one of the known tensors with its axes in another order."""
    views = (name + view for name, x in known if (view := _view(x, wanted)) is not None)
    return min(views, key=len, default=None)


def _view(x: Tensor, wanted: Tensor) -> str | None:
    if x.layout != torch.strided or x.is_nested or (x.data_ptr(), x.numel()) != (wanted.data_ptr(), wanted.numel()):
        return None
    text = ""
    if (x.ndim, wanted.ndim) == (3, 4):
        x, text = x.unsqueeze(1), ".unsqueeze(1)"
    elif (x.ndim, wanted.ndim) == (4, 3):
        x, text = x.squeeze(1), ".squeeze(1)"
    for order in permutations(range(x.ndim)) if x.ndim == wanted.ndim else ():
        view = x.permute(order)
        pairs = zip(view.shape, view.stride(), wanted.stride(), strict=True)
        if view.shape == wanted.shape and all(ours == theirs for size, ours, theirs in pairs if size > 1):
            moved = tuple(axis for axis, own in enumerate(order) if axis != own)
            return text + ("" if not moved else f".transpose{moved}" if len(moved) == 2 else f".permute{order}")
    return None
