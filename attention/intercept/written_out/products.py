"""Every way to write a product of two tensors, in the one form of an einsum."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor

PRODUCTS = frozenset({"matmul", "bmm", "baddbmm", "einsum"})
Labels = tuple[Hashable, ...]


class Factor(NamedTuple):
    tensor: Tensor
    labels: Labels

    def along(self, labels: Labels) -> Tensor:
        """View it with one axis for each of these labels, which has size 1 where it lacks the label."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        x = self.tensor if order == sorted(order) else self.tensor.permute(order)
        return x if len(order) == len(labels) else x[tuple(slice(None) if y in self.labels else None for y in labels)]


class Product(NamedTuple):
    """`times * (left · right) + added_times * added`, summed over one label."""

    left: Factor
    right: Factor
    labels: Labels  # of the result
    summed: Hashable
    times: Any = 1
    added: Tensor | None = None
    added_times: Any = 0

    def result_size(self) -> int:
        factors = (self.left, self.right)
        sizes = [dict(zip(factor.labels, factor.tensor.shape, strict=True)) for factor in factors]
        return math.prod(max(each.get(label, 1) for each in sizes) for label in self.labels)


def product_of(name: str, arguments: tuple[Any, ...], named: dict[str, Any]) -> Product | None:
    """None if it is no plain product of two floating-point tensors."""
    if name == "einsum":
        equation, *tensors = arguments
        tensors = list(tensors[0]) if len(tensors) == 1 and not isinstance(tensors[0], Tensor) else tensors
        return _einsum(equation, *tensors) if isinstance(equation, str) and _are_factors(tensors) else None
    if name == "baddbmm":
        tensors = [*arguments[1:], *(named[key] for key in ("batch1", "batch2") if key in named)]
        if not arguments or not _are_factors(tensors) or named.keys() - {"alpha", "beta", "batch1", "batch2"}:
            return None
        beta = named.get("beta", 1)
        added = arguments[0] if beta != 0 else None  # which then may hold anything, even NaN
        return _matmul(*tensors)._replace(times=named.get("alpha", 1), added=added, added_times=beta)
    return _matmul(*arguments) if _are_factors(arguments) and not named else None


def _are_factors(tensors: Any) -> bool:
    return len(tensors) == 2 and all(
        isinstance(x, Tensor) and x.ndim > 1 and x.is_floating_point() and not x.is_nested and not x.is_sparse
        for x in tensors
    )


def _leading(count: int) -> Labels:
    """Labels that count from the right, as broadcasting does."""
    return tuple(range(-count, 0))


def _matmul(left: Tensor, right: Tensor) -> Product:
    return Product(
        Factor(left, (*_leading(left.ndim - 2), "row", "inner")),
        Factor(right, (*_leading(right.ndim - 2), "inner", "column")),
        (*_leading(max(left.ndim, right.ndim) - 2), "row", "column"),
        "inner",
    )


def _einsum(equation: str, left: Tensor, right: Tensor) -> Product | None:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow or inputs.count(",") != 1:
        return None
    factors = [Factor(x, _labels(text, x.ndim)) for x, text in zip((left, right), inputs.split(","), strict=True)]
    leading = max(sum(isinstance(label, int) for label in factor.labels) for factor in factors)
    labels = _labels(output, len(output.replace(".", "")) + leading)
    summed = {label for factor in factors for label in factor.labels if label not in labels}
    if len(summed) != 1 or any(len(set(x.labels)) < len(x.labels) or not summed < set(x.labels) for x in factors):
        return None
    return Product(factors[0], factors[1], labels, summed.pop())


def _labels(text: str, count: int) -> Labels:
    before, dots, after = text.partition("...")
    return (*before, *_leading(count - len(before + after) if dots else 0), *after)
