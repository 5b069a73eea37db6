"""Follows the results of products through torch's functions, and knows each tensor's chain.

The search feeds it a step's real tensors, eager code its deferred ones, and compiled code those of Dynamo's graph.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from attnbench.attention.intercept.written_out.chain import ALIASING, STEPS, Chain, LessMaximum, NotAttentionError
from attnbench.attention.intercept.written_out.products import PRODUCTS, Product, product_of

# These ask nothing of a tensor's values.
METADATA = frozenset(
    {"shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "dtype", "device", "layout"}
    | {"is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_floating_point", "is_complex", "requires_grad"}
    | {"stride", "is_contiguous", "element_size", "hash"}
)
# What a model does to weights that it hands out. That need not be computed until somebody reads the result.
HANDING_OUT = frozenset({"mean", "sum", "amax", "detach", "getitem", "stack", "cat", "expand", "cpu"})
FOLLOWED = HANDING_OUT | STEPS.keys()
# These take one argument, at this place, only for its shape, dtype or device.
_TEMPLATES = {
    **dict.fromkeys(("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "new_tensor"), 0),
    **dict.fromkeys(("expand_as", "view_as", "reshape_as", "type_as", "to"), 1),
}
_OTHER_NAMES = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"}
_IN_PLACE = ("iadd", "isub", "imul", "idiv", "itruediv")


class Operation(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    named: dict[str, Any]
    in_place: bool

    @classmethod
    def of(cls, function: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> "Operation":
        """`function` can also be a method's name."""
        name, in_place = _name_of(function)
        return cls(name, arguments, named, in_place or bool(named.get("inplace")))

    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        for x in (*self.arguments, *self.named.values()):
            if isinstance(x, (list, tuple)):
                found += [y for y in x if isinstance(y, Tensor)]
            elif isinstance(x, Tensor):
                found.append(x)
        return found

    def with_template(self, change: Callable[[Any], Any]) -> "Operation":
        """Change the argument whose values do not matter, such as the scores in `mask.expand_as(scores)`."""
        if (place := _TEMPLATES.get(self.name)) is None:
            return self
        return self._replace(arguments=tuple(change(x) if n == place else x for n, x in enumerate(self.arguments)))

    def result_from(self, returned: Any) -> Any:
        return self.arguments[0] if self.name == "setitem" else returned

    @property
    def is_followed(self) -> bool:
        """A tape keeps lists as tuples, and as an index the two mean different things."""
        has_a_list_index = self.name in ("getitem", "setitem") and isinstance(self.arguments[1], list)
        return self.name in FOLLOWED and not has_a_list_index


def _name_of(function: Any) -> tuple[str, bool]:
    name = function if isinstance(function, str) else getattr(function, "__name__", "")
    # Another library may have a `softmax` of its own that hands itself to `__torch_function__`.
    if (getattr(function, "__module__", None) or "torch").partition(".")[0] not in ("torch", "_operator"):
        return f"{function.__module__}.{name}", False
    return _plain_name(function.__self__.__name__ if name == "__get__" else name)


@cache
def _plain_name(name: str) -> tuple[str, bool]:
    is_special = name.startswith("__")
    in_place, name = name.endswith("_") and not is_special, name.strip("_") if is_special else name.removesuffix("_")
    if name in _IN_PLACE:
        in_place, name = True, name[1:]
    return _OTHER_NAMES.get(name, name[1:] if name in ("radd", "rmul") else name), in_place or name == "setitem"


@dataclass(eq=False)
class Family:
    """A first product, and all that is made from it."""

    origin: Any  # what the follower's owner wants to know of it
    has_gradients: bool = field(default_factory=torch.is_grad_enabled)
    is_read: bool = False  # then a tensor that we do not know may share memory with one of them
    partners: list["Family"] = field(default_factory=list)  # other products that have been added to it


@dataclass(eq=False)
class _Memory:
    """Shared by a tensor and its views."""

    writes: int = 0


@dataclass(frozen=True)
class Followed:
    family: Family
    chain: Chain | None  # None for what is only handed out
    memory: _Memory
    writes: int = 0  # that its chain knows of
    maximum_over: int | None = None  # it is the scores' largest along this axis of the first product


class Reading(NamedTuple):
    """Attention: a chain that has passed a softmax, and the product of its weights with the values."""

    family: Family
    chain: Chain
    product: Product  # with the weights on the left


class Follower:
    def __init__(self) -> None:
        self.known: Any = WeakIdKeyDictionary()

    def families_in(self, operation: Operation) -> list[Family]:
        read = operation.with_template(lambda _: None).tensors()
        return [self.known[x].family for x in read if x in self.known]

    def begin(self, product: Product, result: Tensor, origin: Any) -> Family:
        self.known[result] = Followed(family := Family(origin), Chain.of(product, result), _Memory())
        return family

    def follow(self, operation: Operation, result: Any) -> None:
        """Note the result of an operation on known tensors, or raise NotAttentionError if that needs their values."""
        operation = self._with_the_scores_first(operation)
        name, (first, *others), named, in_place = operation
        first, *listed = first if isinstance(first, (list, tuple)) else [first]
        before, is_followed = self._find(first), operation.is_followed and isinstance(result, Tensor)
        if not before or not is_followed or "out" in named or not self._knows(*listed):
            raise NotAttentionError(f"its scores or weights go into `{name}`")
        # Inside an autograd.Function, whose own backward pass would be lost.
        if before.family.has_gradients != torch.is_grad_enabled():
            raise NotAttentionError("its scores or weights are used without gradients, or in an autograd.Function")
        chain, maximum_over = None, None
        if name in HANDING_OUT or before.chain is None:
            if in_place or not self._knows(*operation.tensors()):
                raise NotAttentionError("its scores or weights are used again")
            maximum_over = self._maximum_over(before, name, others, named)
        else:
            chain = self._advanced(before, name, result, others, named)
        memory = before.memory if in_place or name in ALIASING or name in HANDING_OUT else _Memory()
        memory.writes += in_place
        self.known[result] = Followed(before.family, chain, memory, memory.writes, maximum_over)

    def reading(self, operation: Operation) -> Reading:
        """Take an operation for the second product, or raise NotAttentionError."""
        product = product_of(*operation[:3]) if operation.name in PRODUCTS else None
        if product is None or product.added is not None or product.times != 1:
            raise NotAttentionError(f"its scores or weights go into `{operation.name}`")
        for weights, values in ((product.left, product.right), (product.right, product.left)):
            found: Followed | None = self.known.get(weights.tensor)
            if found and found.chain and found.chain.key_axis is not None:
                if found.family.has_gradients != torch.is_grad_enabled():
                    raise NotAttentionError("only a part of it has gradients")
                return Reading(found.family, _chain_of(found), product._replace(left=weights, right=values))
        raise NotAttentionError("a product takes its scores without a softmax")

    def _find(self, x: Any) -> Followed | None:
        return self.known.get(x) if isinstance(x, Tensor) else None

    def _knows(self, *values: Any) -> bool:
        return all(map(self._find, values))

    def _rank(self, x: Any) -> int:
        """Of two products that are added, q · k is the one whose factors share more axes. The other is a bias."""
        if not (found := self._find(x)) or (chain := found.chain) is None:
            return -1
        return len({*chain.product.left.labels} & {*chain.product.right.labels})

    def _with_the_scores_first(self, operation: Operation) -> Operation:
        name, arguments, named, in_place = operation
        if not arguments:
            raise NotAttentionError(f"its scores or weights go into `{name}` by keyword")
        if name == "where" and len(arguments) == 3 and not self._knows(arguments[0]):
            condition, chosen, other = arguments
            if self._knows(chosen):
                return Operation("where", (chosen, condition, other), named, in_place)
            return Operation("masked_fill", (other, condition, chosen), named, in_place)
        commutes = name in ("add", "mul") and len(arguments) == 2 and not named and not in_place
        if commutes and isinstance(arguments[1], Tensor) and self._rank(arguments[1]) > self._rank(arguments[0]):
            return operation._replace(arguments=arguments[::-1])
        return operation

    def _maximum_over(self, before: Followed, name: str, others: list[Any], named: dict[str, Any]) -> int | None:
        given = dict(zip(("dim", "keepdim"), others, strict=False)) | named
        if name == "amax" and before.chain and given.get("keepdim"):
            return before.chain.first_axis(given.get("dim"))
        return before.maximum_over if name == "detach" else None

    def _advanced(self, before: Followed, name: str, result: Tensor, others: list[Any], named: dict[str, Any]) -> Chain:
        chain = _chain_of(before)
        other = self._find(others[0]) if others else None
        if other and not named:
            if name == "sub" and other.maximum_over is not None and other.family is before.family:
                return chain.with_term(LessMaximum(other.maximum_over), result)
            if name == "add" and other.chain and (summed := chain.plus(_chain_of(other), result)):
                before.family.partners.append(other.family)
                return summed
        if name not in ALIASING:  # those take another tensor only for its dtype or shape
            for family in self.families_in(Operation(name, tuple(others), named, in_place=False)):
                family.is_read = True
        try:
            return STEPS[name](chain, result, *others, **named)
        except TypeError:
            _require_known_parameters(name, others, named)
            raise


def _require_known_parameters(name: str, others: list[Any], named: dict[str, Any]) -> None:
    try:
        inspect.signature(STEPS[name]).bind(None, None, *others, **named)
    except TypeError:
        raise NotAttentionError(f"its scores go into a form of `{name}` that is not known") from None


def _chain_of(followed: Followed) -> Chain:
    if followed.family.is_read:
        raise NotAttentionError("its scores or weights are used again")
    if followed.writes != followed.memory.writes:
        raise NotAttentionError("its scores are changed in place through another view of them")
    assert followed.chain
    return followed.chain
