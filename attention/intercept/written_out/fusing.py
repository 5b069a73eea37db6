"""Turns a reading into the arguments of one attention call, and that call's output into the second product's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from attnbench.attention.compat import assert_on_the_device
from attnbench.attention.intercept.mask_reading import BEYOND_ANY_SCORE, NEGLIGIBLE, largest_product
from attnbench.attention.intercept.written_out import chain as terms
from attnbench.attention.intercept.written_out.call import Arguments
from attnbench.attention.intercept.written_out.chain import Chain, NotAttentionError
from attnbench.attention.intercept.written_out.follower import Reading
from attnbench.attention.intercept.written_out.products import Factor
from attnbench.attention.intercept.written_out.views import View, carried_back, carried_on

_FILL_TOO_SMALL = "attnbench: the scores have grown as large as the number that hides keys. Hide them with -inf"


class Fused(NamedTuple):
    arguments: Arguments
    restore: Callable[[Tensor], Tensor]  # gives the call's output the axes of the second product
    square_mask: Tensor | None  # its only mask, if that is one square for all rows and heads, and so may be causal
    fills_with_a_number: bool  # and not with -inf, so a query that sees no key gets the mean of all values
    terms: tuple[terms.Term, ...]  # what the code does to the scores, which its arguments have taken up


@dataclass
class _Scores:
    """`scale * left · right`, capped, plus the added tensors, and then filled. All lie on the first product's axes."""

    left: Tensor
    right: Tensor
    scale: float = 1.0
    softcap: float | None = None
    added: list[Tensor] = field(default_factory=list)
    # Each has its mask, its value, and how many tensors had been added before it.
    fills: list[tuple[Tensor, float, int]] = field(default_factory=list)
    shifted_along: set[int] = field(default_factory=set)

    @classmethod
    def of(cls, chain: Chain, key_axis: int) -> "_Scores":
        product = chain.product
        axes = (*product.labels, product.summed)
        scores = cls(product.left.along(axes).to(chain.dtype), product.right.along(axes).to(chain.dtype))
        for term in chain.terms:
            scores.take(term, key_axis)
        return scores

    def take(self, term: terms.Term, key_axis: int) -> None:
        match term:
            case terms.Times(factor):
                self._times(factor)
            case terms.TimesTensor(operand, divides):
                tensor = operand.on_first_axes()
                self._times_tensor(tensor.reciprocal() if divides else tensor, key_axis)
            case terms.Plus(operand, factor):
                added = operand.on_first_axes()
                self.added.append(added if factor == 1 and added.is_floating_point() else added * factor)
            case terms.PlusProduct(chain):
                other = _Scores.of(chain, key_axis)
                self.left = _joined(self.left, other.left * (other.scale / self.scale))
                self.right = _joined(self.right, other.right)
            case terms.Fill(operand, where, value):
                mask = operand.on_first_axes()
                self.fills.append((mask if where else ~mask, value, len(self.added)))
            case terms.Tanh():
                if self.softcap or self.added or self.fills or self.shifted_along:
                    raise NotAttentionError("the cap comes after a mask or a bias")
                self.softcap = 1.0
            case terms.LessMaximum(axis):
                self.shifted_along.add(axis)

    def _times(self, factor: float) -> None:
        if not 0 < abs(factor) < math.inf or (factor < 0 and self.fills):
            raise NotAttentionError(f"the scores are multiplied by {factor:g}")
        self.left = self.left if factor > 0 else -self.left
        self.scale *= abs(factor)
        self.softcap = self.softcap and self.softcap * abs(factor)
        self.added = [x * factor for x in self.added]
        self.fills = [(mask, value * factor, earlier) for mask, value, earlier in self.fills]

    def _times_tensor(self, factor: Tensor, key_axis: int) -> None:
        if factor.shape[key_axis] != 1 or self.softcap or self.fills:
            raise NotAttentionError("the scores are multiplied by a tensor that a query cannot take up")
        if self.left.shape[key_axis] == 1:
            self.left = (self.left * factor[..., None]).to(self.left.dtype)
        else:
            self.right = (self.right * factor[..., None]).to(self.right.dtype)
        self.added = [x * factor for x in self.added]


def _joined(first: Tensor, second: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(first.shape[:-1], second.shape[:-1])
    return torch.cat([x.expand(*shape, -1) for x in (first, second)], dim=-1)


class _Axes:
    """Between the first product's axes and [rows, heads, queries or keys, channels]."""

    def __init__(self, chain: Chain, of_queries: Factor, of_keys: Factor, k: Tensor, v: Tensor) -> None:
        labels, self.shape = chain.product.labels, chain.first_shape
        own = [axis for axis, label in enumerate(labels) if label in of_queries.labels and label not in of_keys.labels]
        if not own or v.shape[own[-1]] != 1:
            raise NotAttentionError("each query has keys or values of its own")
        assert chain.key_axis is not None
        self.query, self.key = own[-1], chain.key_axis
        self.batch = [axis for axis in range(len(labels)) if axis not in (self.query, self.key)]
        sizes = [self.shape[axis] for axis in self.batch]
        is_shared = len(sizes) > 1 and sizes[-1] > 1 and k.shape[self.batch[-1]] == v.shape[self.batch[-1]] == 1
        # With one axis, the heads may lie in it. With three, the last can be the heads of a group.
        split = 1 if len(sizes) < 2 else len(sizes) - (2 if is_shared and len(sizes) > 2 else 1)
        self.sizes, self.kv_sizes = sizes, [*sizes[:-1], 1] if is_shared else sizes
        self.split = split

    def of_tokens(self, x: Tensor, token_axis: int, sizes: list[int]) -> Tensor:
        other = self.query + self.key - token_axis
        x = _permuted(x.squeeze(other), [axis - (axis > other) for axis in (*self.batch, token_axis)])
        shape = (*sizes, self.shape[token_axis], x.shape[-1])
        x = x if tuple(x.shape) == shape else x.expand(shape)
        return x if len(sizes) == 2 else x.reshape(*self._rows_and_heads(sizes), *shape[-2:])

    def of_scores(self, x: Tensor) -> Tensor:
        x = _permuted(x, [*self.batch, self.query, self.key])
        x = View(tuple(self.sizes), self._rows_and_heads(self.sizes)).carry(x)
        return x if x.shape[-1] == self.shape[self.key] else x.expand(-1, -1, -1, self.shape[self.key])

    def of_output(self, output: Tensor) -> Tensor:
        order = [*self.batch, self.query, self.key]
        output = output if len(self.sizes) == 2 else output.reshape(*self.sizes, *output.shape[2:])
        return _permuted(output.unsqueeze(-2), [order.index(axis) for axis in range(len(order))])

    def _rows_and_heads(self, sizes: list[int]) -> tuple[int, int]:
        return math.prod(sizes[: self.split]), math.prod(sizes[self.split :])


def _permuted(x: Tensor, order: list[int]) -> Tensor:
    """Each view costs the host time in both passes."""
    return x if order == sorted(order) else x.permute(*order, *range(len(order), x.ndim))


def fused(reading: Reading, dtype: torch.dtype, *, causal: bool | None = None, in_a_graph: bool = False) -> Fused:
    """`dtype` is that of the second product. With `causal`, a square mask is not read, and the caller must prove it."""
    chain, (weights, values, labels, summed, *_) = reading.chain, reading.product
    assert chain.key_axis is not None
    channels = [label for label in values.labels if label not in weights.labels]
    if len(channels) != 1 or chain.first_axis(weights.labels.index(summed)) != chain.key_axis:
        raise NotAttentionError("the second product does not sum over the axis of the softmax")
    own_labels = (*weights.labels, *channels)
    v = values.along(own_labels)
    if any(size != 1 and size != own for size, own in zip(v.shape, chain.shape, strict=False)):
        raise NotAttentionError("several sets of values share the weights")
    v, scores, first = carried_back(v, chain.views), _Scores.of(chain, chain.key_axis), chain.product
    if scores.shifted_along - {chain.key_axis}:
        raise NotAttentionError("a maximum over another axis than the keys' is subtracted")
    sides = [(first.left, scores.left), (first.right, scores.right)]
    (of_queries, q), (of_keys, k) = sides[::-1] if first.labels[chain.key_axis] in first.left.labels else sides
    axes, wide = _Axes(chain, of_queries, of_keys, k, v), torch.promote_types(chain.dtype, dtype)
    q = axes.of_tokens(q.to(wide), axes.query, axes.sizes)
    k, v = (axes.of_tokens(x.to(wide), axes.key, axes.kv_sizes) for x in (k, v.to(dtype)))
    scores.added = [axes.of_scores(x) for x in scores.added]
    scores.fills = [(axes.of_scores(mask), *rest) for mask, *rest in scores.fills]  # type: ignore[misc]

    def restore(output: Tensor) -> Tensor:
        output = carried_on(axes.of_output(output.to(dtype)), chain.views).squeeze(weights.labels.index(summed))
        return Factor(output, tuple(label for label in own_labels if label != summed)).along(labels)

    arguments, square_mask = _with_masks(q, k, v, scores, chain, causal=causal, in_a_graph=in_a_graph)
    is_finite = any(value != -math.inf for _, value, _ in scores.fills) and not chain.zeroes_filled
    return Fused(arguments, restore, square_mask, is_finite, chain.terms)


def _with_masks(
    q: Tensor, k: Tensor, v: Tensor, scores: _Scores, chain: Chain, *, causal: bool | None, in_a_graph: bool
) -> tuple[Arguments, Tensor | None]:
    finite = [value for _, value, _ in scores.fills if value != -math.inf]
    bias = _sum([x for x in scores.added if x.requires_grad])
    constant = _sum([x for x in scores.added if not x.requires_grad])
    hidden = reduce(torch.logical_or, [mask for mask, _, _ in scores.fills]) if scores.fills else None
    if hidden is not None and finite and (max(finite) > -BEYOND_ANY_SCORE or constant is not None):
        _require_that_fills_hide(max(finite), hidden, q, k, scores, in_a_graph=in_a_graph)
    only = hidden if constant is None else constant if hidden is None else None
    is_square = only is not None and tuple(only.shape) == (1, 1, k.shape[2], k.shape[2]) and q.shape[2] == k.shape[2]
    square = only if is_square else None
    is_causal = square is not None and (not departs_from_causal(square) if causal is None else causal)
    mask = None if is_causal else constant
    if hidden is not None and not is_causal:
        blind = hidden.all(-1, keepdim=True) if finite and not chain.zeroes_filled else None
        if blind is not None and (in_a_graph or blind.any()):
            q, hidden = q * ~blind, hidden & ~blind
            if scores.added or len({value for _, value, _ in scores.fills}) > 1:
                everything = _where_filled_alone(scores, blind)
                bias, constant = (everything, None) if everything.requires_grad else (None, everything)
        mask = ~hidden if constant is None else torch.where(hidden, -math.inf, constant)
    dropout = round(1 - chain.kept, 12)
    return Arguments(q, k, v, mask, bias, is_causal, scores.scale, scores.softcap, dropout), square


def _sum(tensors: list[Tensor]) -> Tensor | None:
    return reduce(torch.add, tensors) if tensors else None


def _where_filled_alone(scores: _Scores, blind: Tensor) -> Tensor:
    """All that is added. A query whose scores are all filled gets the fills, and what was added after them."""
    filled = blind.new_zeros((), dtype=torch.promote_types(scores.left.dtype, torch.float32))
    for count in range(len(scores.added) + 1):
        for mask, value, earlier in scores.fills:
            filled = torch.where(mask, value, filled) if earlier == count else filled
        filled = filled + scores.added[count] if count < len(scores.added) else filled
    largest = filled.detach().amax(-1, keepdim=True)
    return torch.where(blind, filled - largest.nan_to_num(neginf=0.0), sum(scores.added))


def _require_that_fills_hide(
    value: float, hidden: Tensor, q: Tensor, k: Tensor, scores: _Scores, *, in_a_graph: bool
) -> None:
    """A key that is filled with a finite number has no weight only while the other scores stay far above that."""
    with torch.no_grad():
        largest = largest_product(q, k) * scores.scale
        largest = largest.clamp(max=scores.softcap) if scores.softcap else largest
        needed = 2 * largest + NEGLIGIBLE
        if (added := _sum(scores.added)) is not None:
            best_of_each_query = torch.where(hidden, -math.inf, added).amax(-1).masked_fill(hidden.all(-1), 0)
            needed = needed + sum(x.amax().clamp(min=0) for x in scores.added) - best_of_each_query.amin()
        holds = needed < -value
    if in_a_graph:
        assert_on_the_device(holds, _FILL_TOO_SMALL)
    elif not holds:
        raise NotAttentionError(f"its keys are hidden with {value:g}, and the scores could come near that")


def departs_from_causal(mask: Tensor, *, in_a_graph: bool = False) -> Tensor:
    """One boolean, on the mask's device."""
    future = (_future if in_a_graph else _kept_future)(mask.shape[-1], mask.dtype, mask.device)
    # Inductor fails on `==` between two booleans that it computes from indices.
    return (mask.logical_xor(future) if mask.dtype == torch.bool else mask != future).any()


def _future(tokens: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((tokens, tokens), True if dtype == torch.bool else -math.inf, dtype=dtype, device=device).triu(1)


_kept_future = lru_cache(maxsize=1)(_future)
