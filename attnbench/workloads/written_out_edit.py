"""Writes the call to SDPA that could replace attention that is written out, in the code's own names and layout."""

import ast
import linecache
import math
from collections.abc import Iterable, Iterator
from itertools import permutations
from pathlib import Path
from types import FrameType

import torch
from torch import Tensor

from attnbench.attention.intercept.written_out.follower import Operation
from attnbench.attention.intercept.written_out.fusing import Fused
from attnbench.attention.intercept.written_out.rewriting import Position
from attnbench.results.record import WrittenOut
from attnbench.source_lines import calling_line

Named = tuple[str, Tensor]  # an expression, and its value


def operands_at(position: Position, operation: Operation) -> list[Named]:
    """Pair the tensors of a product with their expressions."""
    for node in ast.walk(ast.parse("".join(linecache.getlines(position.file)))):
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


def edit_for(
    found: Fused, first: Position, operands: list[Named], second: Position, frame: FrameType, operation: Operation
) -> WrittenOut:
    """`operands` are the first product's. The frame and the operation are the second's, whose result the call gives."""
    if frame.f_code.co_name == "multi_head_attention_forward":
        return WrittenOut(where=calling_line(), call="attention(query, key, value, ..., need_weights=False)")
    is_below = first.file == second.file and frame.f_code.co_firstlineno <= first.line < second.line
    call = _call_for(
        found, frame, (operands if is_below or first.line == second.line else []) + operands_at(second, operation)
    )
    return WrittenOut(
        where=f"{Path(first.file).name}:{first.line}", last_line=second.line if is_below else None, call=call
    )


def _call_for(found: Fused, frame: FrameType, operands: list[Named]) -> str:
    q, k, v, mask, bias, causal, scale, softcap, dropout = found.arguments
    known = [(name, x) for name, x in frame.f_locals.items() if type(x) is Tensor] + operands
    views = [_view_among(known, x) for x in (q, k, v)]
    words, remarks = [view or name for view, name in zip(views, "qkv", strict=True)], []
    output = torch.empty(*q.shape[:3], v.shape[3], dtype=q.dtype, device="meta")
    after = _view_among([("", output)], found.restore(output))
    if not all(views) or after is None:
        remarks.append("q, k, v and the result are [batch, heads, tokens, channels]")
    if mask is not None or bias is not None:
        is_boolean = bias is None and mask is not None and mask.dtype == torch.bool
        words.append("attn_mask=seen" if is_boolean else "attn_mask=added")
        hidden = ", with -inf for a hidden key" if mask is not None or causal else ""
        remarks.append("seen is True where a key counts" if is_boolean else f"added is all that the scores get{hidden}")
        remarks += ["a query that sees no key then gets zeros, and not the mean of v"] * found.fills_with_a_number
    elif causal:
        words.append("is_causal=True")
    if dropout:
        words.append(f"dropout_p={dropout:g}" + (" if self.training else 0.0" if "self" in frame.f_locals else ""))
    words += [] if math.isclose(scale, q.shape[3] ** -0.5) else [f"scale={scale:.8g}"]
    words += ["enable_gqa=True"] if k.shape[1] != q.shape[1] else []
    remarks += [f"but SDPA lacks the cap of {softcap:g}, which flash-attn takes as `softcap`"] if softcap else []
    comment = f"  # {'; '.join(remarks)}" if remarks else ""
    return f"F.scaled_dot_product_attention({', '.join(words)}){after or ''}{comment}"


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
