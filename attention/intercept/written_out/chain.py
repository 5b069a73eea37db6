"""What has been done to a product of q and k. It only describes, and makes no call to torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnbench.attention.compat import is_fake
from attnbench.attention.intercept.written_out.products import Product
from attnbench.attention.intercept.written_out.views import Shape, View, carried_back, extended, first_axis


class NotAttentionError(Exception):
    """No fused call computes this. The message completes the sentence "It stays as it is, since ..."."""


class Operand(NamedTuple):
    """A tensor that met the scores under these views."""

    tensor: Tensor
    axes: int
    views: tuple[View, ...]

    def on_first_axes(self) -> Tensor:
        x = self.tensor
        return carried_back(x if x.ndim == self.axes else x[(None,) * (self.axes - x.ndim)], self.views)


class Times(NamedTuple):
    factor: float


class TimesTensor(NamedTuple):
    factor: Operand
    divides: bool


class Plus(NamedTuple):
    added: Operand
    factor: float


class PlusProduct(NamedTuple):
    """Another product over the same axes, which makes one product over more channels."""

    other: "Chain"


class Fill(NamedTuple):
    mask: Operand
    where: bool  # the mask's value at the scores that are filled
    value: float


class Tanh(NamedTuple):
    pass


class LessMaximum(NamedTuple):
    axis: int


Term = Times | TimesTensor | Plus | PlusProduct | Fill | Tanh | LessMaximum


@dataclass(frozen=True)
class Chain:
    product: Product
    first_shape: Shape
    dtype: torch.dtype  # in which the product is taken
    shape: Shape
    views: tuple[View, ...] = ()
    terms: tuple[Term, ...] = ()  # up to the softmax
    key_axis: int | None = None  # of the first product, once the softmax has shown it
    kept: float = 1.0  # by dropout
    zeroes_filled: bool = False  # after the softmax

    @classmethod
    def of(cls, product: Product, result: Tensor) -> "Chain":
        chain = cls(product, tuple(result.shape), result.dtype, tuple(result.shape))
        chain = chain if product.times == 1 else _times(chain, result, product.times)
        return chain if product.added is None else _add(chain, result, product.added, alpha=product.added_times)

    def operand(self, x: Tensor) -> Operand:
        return Operand(x, len(self.shape), self.views)

    def with_term(self, term: Term, result: Tensor) -> "Chain":
        if self.key_axis is not None:
            raise NotAttentionError("the weights are changed after the softmax")
        if tuple(result.shape) != self.shape:
            raise NotAttentionError("the scores are broadcast to a larger shape")
        return replace(self, terms=(*self.terms, term))

    def viewed(self, view: View) -> "Chain":
        return replace(self, shape=view.after, views=extended(self.views, view))

    def first_axis(self, axis: Any) -> int | None:
        return first_axis(axis % len(self.shape), self.views) if isinstance(axis, int) else None

    def plus(self, other: "Chain", result: Tensor) -> "Chain | None":
        """The sum of two products as one, if both are only scaled so far."""
        pair = (self, other)
        are_plain = all(not x.views and x.key_axis is None and all(type(y) is Times for y in x.terms) for x in pair)
        are_alike = len({(x.product.left.labels, x.product.right.labels, x.product.labels, x.dtype) for x in pair}) == 1
        fits = are_plain and are_alike and self.shape == other.shape
        return self.with_term(PlusProduct(other), result) if fits else None


def _number(x: Any) -> float:
    if isinstance(x, Tensor) and (x.numel() != 1 or x.requires_grad or is_fake(x)):
        raise NotAttentionError("the scores are filled from a tensor")
    return float(x)


# The steps have torch's own parameters, after the chain and the step's result.


def _times(chain: Chain, result: Tensor, other: Any) -> Chain:
    term = TimesTensor(chain.operand(other), divides=False) if isinstance(other, Tensor) else Times(float(other))
    return chain.with_term(term, result)


def _divide(chain: Chain, result: Tensor, other: Any) -> Chain:
    if isinstance(other, Tensor):
        return chain.with_term(TimesTensor(chain.operand(other), divides=True), result)
    return _times(chain, result, 1 / float(other) if other else 0.0)


def _add(chain: Chain, result: Tensor, other: Any, *, alpha: Any = 1) -> Chain:
    added = other if isinstance(other, Tensor) else torch.full((), float(other), device=result.device)
    return chain.with_term(Plus(chain.operand(added), float(alpha)), result)


def _subtract(chain: Chain, result: Tensor, other: Any, *, alpha: Any = 1) -> Chain:
    return _add(chain, result, other, alpha=-alpha)


def _masked_fill(chain: Chain, result: Tensor, mask: Tensor, value: Any, *, where: bool = True) -> Chain:
    fill = Fill(chain.operand(mask), where, _number(value))
    if chain.key_axis is None:
        return chain.with_term(fill, result)
    fills = [term for term in chain.terms if isinstance(term, Fill)]
    is_the_same = len(fills) == 1 and fills[0].mask.tensor is mask and fills[0].mask[1:] == fill.mask[1:]
    if fill.value != 0 or not is_the_same or fills[0].where != where:
        raise NotAttentionError("the weights are masked after the softmax")
    return replace(chain, zeroes_filled=True)


def _set_item(chain: Chain, result: Tensor, index: Any, value: Any) -> Chain:
    """`scores[mask] = value`, also with whole axes around the mask, as in `scores[:, :, mask]`."""
    parts = list(index) if isinstance(index, tuple) else [index]
    masks = [n for n, x in enumerate(parts) if isinstance(x, Tensor) and x.dtype == torch.bool and x.ndim]
    whole = [x for x in parts if x is ... or (isinstance(x, slice) and x == slice(None))]
    if len(masks) != 1 or len(whole) != len(parts) - 1 or sum(x is ... for x in whole) > 1:
        raise NotAttentionError("a part of its scores or weights is overwritten")
    (place,), axes = masks, len(chain.shape)
    mask, has_ellipsis_before = parts[place], any(x is ... for x in parts[:place])
    end = axes - len(parts[place + 1 :]) if has_ellipsis_before else place + mask.ndim
    if tuple(mask.shape) != chain.shape[max(0, end - mask.ndim) : end]:
        raise NotAttentionError("its mask does not fit its scores")
    return _masked_fill(chain, result, mask if end == axes else mask[(..., *[None] * (axes - end))], value)


def _where(chain: Chain, result: Tensor, condition: Tensor, other: Any) -> Chain:
    return _masked_fill(chain, result, condition, other, where=False)


def _softmax(chain: Chain, result: Tensor, dim: Any = None, *others: Any, **named: Any) -> Chain:
    if chain.key_axis is not None:
        raise NotAttentionError("the weights pass a second softmax")
    axis, product = chain.first_axis(named.get("axis", dim)), chain.product
    if axis is None:
        raise NotAttentionError("the softmax is not over one whole axis of the product")
    if (product.labels[axis] in product.left.labels) == (product.labels[axis] in product.right.labels):
        raise NotAttentionError("the softmax is over a batch axis of the product")
    return replace(chain, key_axis=axis)


def _dropout(
    chain: Chain, result: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False, **named: Any
) -> Chain:
    if not named.get("train", training) or not p:
        return chain
    if chain.key_axis is None or p == 1:
        raise NotAttentionError("dropout comes before the softmax, or drops everything")
    return replace(chain, kept=chain.kept * (1 - float(p)))


def _nan_to_num(chain: Chain, result: Tensor, nan: float | None = 0.0) -> Chain:
    if chain.key_axis is None or nan:
        raise NotAttentionError("the scores pass nan_to_num")
    return chain  # a query that sees no key gives zeros anyway


def _same_values(chain: Chain, result: Tensor, *_: Any, **__: Any) -> Chain:
    if not result.is_floating_point() or result.device != chain.product.left.tensor.device:
        raise NotAttentionError("the scores go to another device, or become integers")
    return chain


def _reshape(chain: Chain, result: Tensor, *arguments: Any, **named: Any) -> Chain:
    if any(isinstance(x, torch.dtype) for x in (*arguments, *named.values())):
        raise NotAttentionError("the scores' bits are read as another dtype")
    return chain.viewed(View(chain.shape, tuple(result.shape)))


def _permute(chain: Chain, result: Tensor, *order: Any, dims: Any = None) -> Chain:
    axes = dims or (order if isinstance(order[0], int) else order[0])
    return chain.viewed(View(chain.shape, tuple(result.shape), tuple(axis % len(axes) for axis in axes)))


def _transpose(chain: Chain, result: Tensor, dim0: int = -2, dim1: int = -1) -> Chain:
    order = list(range(len(chain.shape)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(chain, result, order)


Step = Callable[..., Chain]
_CASTS = ("contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16")
_RESHAPES = ("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze")
_TRANSPOSES = ("transpose", "swapaxes", "swapdims", "mT")
# The result of these can share its memory with their input.
ALIASING: dict[str, Step] = {
    "permute": _permute,
    "dropout": _dropout,
    **dict.fromkeys(_CASTS, _same_values),
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(_TRANSPOSES, _transpose),
}
STEPS: dict[str, Step] = ALIASING | {
    "mul": _times,
    "div": _divide,
    "neg": lambda chain, result: _times(chain, result, -1),
    "add": _add,
    "sub": _subtract,
    "tanh": lambda chain, result: chain.with_term(Tanh(), result),
    "masked_fill": _masked_fill,
    "setitem": _set_item,
    "where": _where,
    "softmax": _softmax,
    "nan_to_num": _nan_to_num,
    "clone": _same_values,
}
