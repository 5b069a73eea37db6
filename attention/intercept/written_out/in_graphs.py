"""Fuses attention in code that Dynamo is tracing, by reading the graph that it has made so far.

The graph is the sure source: Dynamo takes `scores + bias` past the methods of a tensor's subclass. The model's own
nodes stay in it, and the compiler drops those that nothing reads. Two nodes are added around the fused call. Each
follows the chain anew whenever it runs, which is on the compiler's fake tensors, so that sizes can stay symbols.
"""

import hashlib
import math
import operator
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import map_arg

from attnbench.attention import compat
from attnbench.attention.compat import comptime
from attnbench.attention.intercept.written_out.call import attend
from attnbench.attention.intercept.written_out.chain import NotAttentionError
from attnbench.attention.intercept.written_out.follower import FOLLOWED, METADATA, Follower, Operation
from attnbench.attention.intercept.written_out.fusing import Fused, departs_from_causal, fused
from attnbench.attention.intercept.written_out.products import PRODUCTS, product_of
from attnbench.attention.intercept.written_out.rewriting import PLACES

_PLACE, _STRETCH = "attnbench_place", "attnbench_stretch"  # keys of a node's `meta`
_NO_LONGER_CAUSAL = "attnbench: this attention's mask was causal in the first steps, and is not now. Train it as_is"
_MOST_NODES = 200  # between the two products
left_in_graphs: dict[str, str] = {}  # why a graph keeps the code's own lines, for the line of each such second product
_stretches: "WeakValueDictionary[str, _Stretch]" = WeakValueDictionary()  # by their keys


def fused_in_the_graph(number: int, result: Tensor) -> Tensor:
    """`result` is that of a first or a second product. The two callbacks set this function's variables."""
    tensors: Any = None
    constants: Any = None
    comptime(_read)
    if tensors is None:
        return result
    output = attend(*tensors, *constants)
    comptime(_restore)
    return output


def _read(context: Any) -> None:
    if torch.compiler.is_exporting():  # asked here, since in traced code torch 2.11 always says yes
        return
    last: Node = context.get_local("result").as_proxy().node
    if (place := PLACES[context.get_local("number").as_python_constant()]).begins:
        last.meta[_PLACE] = place
    try:
        stretch = _Stretch(last)
        with compat.fake_mode_of(context):
            arguments = stretch.fused(*(x.meta["example_value"] for x in stretch.inputs)).arguments
    except NotAttentionError as error:
        if not place.begins:
            left_in_graphs[place.where] = str(error)
        return
    last.meta[_STRETCH] = stretch, _stretches.setdefault(stretch.key, stretch)  # the graph keeps both alive
    compat.set_local(context, "constants", tuple(arguments[5:]))
    compat.set_local_to_call(context, "tensors", arguments_of_attention, [stretch.key, *stretch.inputs])


def _restore(context: Any) -> None:
    stretch: _Stretch = context.get_local("result").as_proxy().node.meta[_STRETCH][0]
    output = context.get_local("output").as_proxy().node
    compat.set_local_to_call(context, "output", output_of_attention, [stretch.key, output, *stretch.inputs])


def arguments_of_attention(key: str, *values: Any) -> tuple[Tensor | None, ...]:
    arguments, _, mask, *_ = _stretches[key].fused(*values)
    if arguments.causal and mask is not None:
        compat.assert_on_the_device(~departs_from_causal(mask, in_a_graph=True), _NO_LONGER_CAUSAL)
    return tuple(arguments[:5])


def output_of_attention(key: str, output: Tensor, *values: Any) -> Tensor:
    stretch = _stretches[key]
    plain = values[stretch.inputs.index(stretch.last)]
    restored = stretch.fused(*values).restore(output)
    return output.new_empty_strided(plain.shape, plain.stride(), dtype=plain.dtype).copy_(restored)


# The compiler's cache may know these two by their names, since the key that they get says all that they will do.
CACHEABLE = [f"{__name__}.{function.__name__}" for function in (arguments_of_attention, output_of_attention)]


@cache
def _own_source() -> bytes:
    """The cache outlasts an upgrade of this package."""
    return hashlib.sha256(
        b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].rglob("*.py")))
    ).digest()


class _AsTraced(NamedTuple):
    """A node's call at one time. Dynamo later replaces arguments, such as a size by its symbol."""

    target: Any
    args: Any
    kwargs: Any


def _as_traced(node: Node) -> _AsTraced:
    is_a_fill = _operation(node, lambda x: x).name in ("where", "masked_fill")
    return _AsTraced(node.target, map_arg(node.args, _as_a_number) if is_a_fill else node.args, node.kwargs)


def _as_a_number(node: Node) -> Any:
    """A fill's value is often written `torch.tensor(-1e9)` or `torch.full([], -1e9)`, and then cast or moved."""
    example, origin = _example(node), node
    if not isinstance(example, Tensor) or example.ndim or not example.is_floating_point() or example.requires_grad:
        return node
    while origin.target in ("to", "type_as") and len(origin.users) == 1:
        origin = origin.all_input_nodes[0]
    is_made_here = origin.target in (torch.tensor, torch.full) and origin.args and len(origin.users) == 1
    value = origin.args[-1] if is_made_here else None
    is_exact = isinstance(value, int | float) and (math.isinf(value) or abs(value) <= _largest(origin, node))
    return value if is_exact else node


def _largest(*nodes: Node) -> float:
    dtypes = [_example(node).dtype for node in nodes]
    return min(torch.finfo(dtype).max if dtype.is_floating_point else 0 for dtype in dtypes)


def _operation(node: Node | _AsTraced, value_of: Callable[[Node], Any]) -> Operation:
    arguments, named = map_arg(node.args, value_of), map_arg(node.kwargs, value_of)
    if node.target is getattr:
        return Operation.of(arguments[1], arguments[:1], {})
    return Operation.of(node.target, tuple(arguments), dict(named))


def _read_by(node: Node) -> list[Node]:
    """List the nodes whose values this one needs."""
    operation, found = _operation(node, lambda x: x).with_template(lambda _: None), list[Node]()
    map_arg((operation.arguments, operation.named), found.append)
    return [] if operation.name in METADATA else found


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


class _Stretch:
    """The nodes that come from a first product, up to the second."""

    def __init__(self, last: Node) -> None:
        before = [node for node in last.graph.nodes if node < last][-_MOST_NODES:]
        self.firsts = {node: node.meta[_PLACE] for node in _firsts_of(last)}
        if not self.firsts:
            raise NotAttentionError("the graph breaks between its two products, or in the backend")
        before = [node for node in before if node >= min(self.firsts)]
        self.nodes = dict.fromkeys(self.firsts)
        for node in before:
            if self.nodes.keys() & _read_by(node):
                self.nodes[node] = None
        self.nodes, self.last = dict.fromkeys(sorted(self.nodes)), last
        self.calls = {node: _as_traced(node) for node in (*self.nodes, last)}
        used = (x for node in (*self.nodes, last) for x in (*node.all_input_nodes, node))
        self.inputs = [x for x in dict.fromkeys(used) if x.target is not operator.setitem]  # that has no result
        if any(x.meta.get("example_value") is None for x in self.inputs) or min(self.firsts) not in before:
            raise NotAttentionError("a part of it is hidden from the compiler")
        if any(free_unbacked_symbols(x.shape) for x in map(_example, self.inputs) if isinstance(x, Tensor)):
            raise NotAttentionError("one of its sizes depends on the data, and is hidden from the compiler")
        self._require_unchanged_inputs([node for node in before if node not in self.nodes])
        calls = {node: _operation(call, lambda x: x) for node, call in self.calls.items()}
        causal = {node: place.is_causal for node, place in self.firsts.items()}
        self.key = hashlib.sha256(
            _own_source() + repr((calls, self.inputs, sorted(causal.items()))).encode()
        ).hexdigest()

    def _require_unchanged_inputs(self, others: list[Node]) -> None:
        """The fused call reads q, k and the masks later than the model did."""
        for node in others:
            operation = _operation(node, _example)
            if operation.in_place or operation.name == "data" or "out" in operation.named:
                used = [_example(x) for each in self.nodes if each < node for x in each.all_input_nodes]
                written = operation.tensors() if "out" in operation.named else operation.arguments[:1]
                if any(
                    compat.share_memory(x, y)
                    for x in used
                    for y in written
                    if isinstance(x, Tensor) and isinstance(y, Tensor)
                ):
                    raise NotAttentionError("q, k or a mask is changed in place between the products")

    def fused(self, *values: Any) -> Fused:
        values_by_node = dict(zip(self.inputs, values, strict=True))
        follower, value_of = Follower(), values_by_node.__getitem__
        first_refusal = None
        for node in self.nodes:
            operation = _operation(self.calls[node], value_of)
            if node in self.firsts and operation.name in PRODUCTS and (product := product_of(*operation[:3])):
                follower.begin(product, value_of(node), self.firsts[node])
                continue
            try:
                follower.follow(operation, operation.result_from(values_by_node.get(node)))
            except NotAttentionError as refusal:
                first_refusal = first_refusal or refusal
                for family in follower.families_in(operation):
                    family.is_read = True
        try:
            reading = follower.reading(_operation(self.calls[self.last], value_of))
        except NotAttentionError as refusal:
            raise first_refusal or refusal from None
        return fused(reading, value_of(self.last).dtype, causal=reading.family.origin.is_causal, in_a_graph=True)


def _firsts_of(last: Node) -> list[Node]:
    """Go back from the second product through all that is not an earlier layer, as far as the first products."""
    found, waiting, seen = [], list(last.all_input_nodes), set[Node]()
    while waiting:
        if (node := waiting.pop()) in seen or not isinstance(_example(node), Tensor):
            continue
        seen.add(node)
        if _PLACE in node.meta:
            found.append(node)
        elif _operation(node, lambda x: x).name in FOLLOWED:
            waiting += node.all_input_nodes
    return found
