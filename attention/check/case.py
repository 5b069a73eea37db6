"""Runs a backend and the oracle on the same inputs, and returns both in the tokens' own order."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, Plan
from attnbench.attention.check.oracle import Oracle, Visibility
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Buckets
from attnbench.attention.problem import Problem

Operator = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Plan], Tensor]
Wrapper = Callable[[Operator], Operator]
Strides = tuple[tuple[int, ...], ...]

OUTPUT = "the output"
GRADIENTS = ("the gradient of q", "the gradient of k", "the gradient of v", "the gradient of the bias")
_BY_TOKEN = (OUTPUT, *GRADIENTS[:3])
_VALUES_IN_A_PART = 1 << 24  # of one tensor


class WrongError(Exception):
    """A result differs from the reference; the message says which, and by how much."""


@dataclass(frozen=True)
class Inputs:
    q: Tensor
    k: Tensor
    v: Tensor
    output_gradient: Tensor
    bias: Tensor | None
    mask: Tensor | None

    def take(self, rows: slice) -> "Inputs":
        mask = None if self.mask is None else self.mask[rows]
        return Inputs(self.q[rows], self.k[rows], self.v[rows], self.output_gradient[rows], self.bias, mask)


def operator(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, plan: Plan) -> Tensor:
    return plan.backend.call(q, k, v, plan.bind(bias, mask))


def with_strides(x: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    if strides is None or 0 in strides:
        return x.clone()
    return torch.empty_strided(x.shape, strides, dtype=x.dtype, device=x.device).copy_(x)


class Bench:
    def __init__(
        self,
        backend: Backend,
        problem: Problem,
        lengths: Lengths,
        strides: Strides | None = None,
        wrap: Wrapper | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        self.problem, self.lengths = problem, lengths
        self.generator = generator or torch.Generator(problem.device).manual_seed(0)
        self.strides = strides or (None, None, None)
        self.plan = backend.plan(problem, lengths)
        self.operator = wrap(operator) if wrap else operator
        visibility = Visibility(problem.pattern, lengths, problem.device)
        self.real, self.real_keys = visibility.real, visibility.real_keys

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.problem.device, dtype=torch.float32)

    def random_inputs(self) -> Inputs:
        problem, pattern = self.problem, self.problem.pattern
        rows, queries, keys = len(self.lengths.rows), self.lengths.width, self.lengths.keys
        q = self.normal(rows, queries, problem.heads, problem.qk_dim)
        k = self.normal(rows, keys, problem.kv_heads, problem.qk_dim)
        v = self.normal(rows, keys, problem.kv_heads, problem.v_dim)
        if pattern.score == "linear":
            q, k = q.exp(), k.exp()
        else:
            # Scaled scores of unit variance: a sharper softmax would hide all keys but one.
            spread = (problem.scale**2 * problem.qk_dim) ** -0.25
            q, k = q * spread, k * spread
        output_gradient = self.normal(rows, queries, problem.heads, problem.v_dim) * self.real[..., None, None]
        bias = mask = None
        if isinstance(pattern.bias, Buckets):
            bias = self.normal(pattern.bias.count, problem.heads)
        elif pattern.bias:
            bias = self.normal(1, problem.heads if pattern.bias == "dense" else 1, queries, keys).to(problem.dtype)
        if pattern.bias == "constant" and bias is not None:
            bias = bias.masked_fill(~self._random_mask(1), float("-inf"))
        if pattern.masked:
            mask = self._random_mask(rows)
        q, k, v, output_gradient = (x.to(problem.dtype) for x in (q, k, v, output_gradient))
        return Inputs(q, k, v, output_gradient, bias, mask)

    def _random_mask(self, rows: int) -> Tensor:
        queries, keys, device = self.lengths.width, self.lengths.keys, self.problem.device
        diagonal = torch.arange(keys, device=device) == torch.arange(queries, device=device)[:, None] % keys
        return (self.normal(rows, 1, queries, keys) > 0) | diagonal

    def leaves(self, inputs: Inputs) -> list[Tensor]:
        """q, k and v as the backend gets them from the model."""
        tensors = zip((inputs.q, inputs.k, inputs.v), self.plan.orders, self.strides, strict=True)
        return [with_strides(order.enter(x), strides) for x, order, strides in tensors]

    def candidate(self, inputs: Inputs) -> dict[str, Tensor]:
        orders = dict(zip(_BY_TOKEN, (self.plan.order, *self.plan.orders), strict=True))
        results = self._run(self.operator, self.plan, self.leaves(inputs), inputs.bias, inputs)
        for name, result in results.items():
            # Filler counts here: a NaN in it reaches the gradients of the weights.
            if not result.isfinite().all():
                raise WrongError(f"{name} holds NaN or infinity")
        return self._real_part({name: orders[name].leave(x) if name in orders else x for name, x in results.items()})

    @property
    def parts(self) -> list[slice]:
        """Rows for the oracle to take at a time. All at once, it would need several times the cell's own memory."""
        problem = self.problem
        if "bias" in problem.features:
            return [slice(None)]  # its gradient is a sum over all rows
        values = max(self.lengths.width, self.lengths.keys) * problem.heads * max(problem.qk_dim, problem.v_dim)
        step = max(1, _VALUES_IN_A_PART // values)
        return [slice(row, row + step) for row in range(0, len(self.lengths.rows), step)]

    def oracle(
        self, inputs: Inputs, rows: slice, dtype: torch.dtype = torch.float64, *, hold_normaliser: bool = False
    ) -> dict[str, Tensor]:
        plan = Oracle(dtype, hold_normaliser=hold_normaliser).plan(self.problem, self.lengths.take(rows))
        inputs = inputs.take(rows)
        leaves = [x.to(dtype, copy=True) for x in (inputs.q, inputs.k, inputs.v)]
        bias = inputs.bias if inputs.bias is None or dtype != torch.float64 else inputs.bias.double()
        return self._real_part(self._run(operator, plan, leaves, bias, inputs), rows)

    def _run(
        self, function: Operator, plan: Plan, leaves: list[Tensor], bias: Tensor | None, inputs: Inputs
    ) -> dict[str, Tensor]:
        backward = self.problem.backward
        q, k, v = (leaf.requires_grad_(backward) for leaf in leaves)
        if bias is not None and "bias" in self.problem.features:
            bias = bias.clone().requires_grad_(backward)
            leaves = [*leaves, bias]
        with torch.set_grad_enabled(backward):
            output = function(q, k, v, bias, inputs.mask, plan)
        shape = (*q.shape[:3], v.shape[3])
        if not isinstance(output, Tensor) or output.shape != shape:
            got = f"has shape {list(output.shape)}" if isinstance(output, Tensor) else f"is a {type(output).__name__}"
            raise WrongError(f"{OUTPUT} {got}; the layout is [batch, tokens, heads, head_dim], here {list(shape)}")
        # Cloned, since a CUDA graph writes its next results to the same place.
        results = {OUTPUT: output.detach().clone()}
        if backward:
            if not output.requires_grad:
                raise WrongError(f"{GRADIENTS[0]} is missing: {OUTPUT} is cut off from autograd")
            output_gradient = plan.order.enter(inputs.output_gradient, fill=0).to(output.dtype)
            gradients = torch.autograd.grad(output, leaves, output_gradient, allow_unused=True, materialize_grads=True)
            results |= {name: gradient.clone() for name, gradient in zip(GRADIENTS, gradients, strict=False)}
        return results

    def _real_part(self, results: dict[str, Tensor], rows: slice = slice(None)) -> dict[str, Tensor]:
        if self.lengths.of_keys.batching == "fixed":
            return results
        real = dict(zip(_BY_TOKEN, (self.real, self.real, self.real_keys, self.real_keys), strict=True))
        return {name: x * real[name][rows, :, None, None] if name in real else x for name, x in results.items()}
