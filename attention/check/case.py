"""Runs a backend and the oracle on the same inputs, and returns both in the tokens' own order."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, Plan, attend, attend_packed
from attnbench.attention.check.oracle import Kept, Oracle, Visibility
from attnbench.attention.layout.bias import alibi_slopes
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Operand
from attnbench.attention.problem import Problem, Strides, Use

Operator = Callable[..., Tensor]  # with the arguments of `attend`
Wrapper = Callable[[Operator], Operator]

OUTPUT = "the output"
DQ, DK, DV = (f"the gradient of {name}" for name in "qkv")
DSINKS = "the gradient of the sinks"
_BY_TOKEN = (OUTPUT, DQ, DK, DV)
_VALUES_IN_A_PART = 1 << 24  # of one tensor


class WrongError(Exception):
    """A result differs from the reference; the message says which, and by how much."""


class RuinedWeightsError(WrongError):
    """A training's weights are no longer finite."""


@contextmanager
def circumstances(circumstance: str) -> Iterator[None]:
    """Put the circumstance in front of a WrongError's message."""
    try:
        yield
    except WrongError as error:
        raise WrongError(f"{circumstance}, {error}") from None


@dataclass(frozen=True)
class Inputs:
    q: Tensor
    k: Tensor
    v: Tensor
    output_gradient: Tensor
    operands: dict[str, Tensor]


def with_strides(x: Tensor, strides: tuple[int, ...] | None, offset: int = 0) -> Tensor:
    """Copy a tensor into this layout. Its gaps hold ones, so that a kernel that reads them is always wrong."""
    if strides is None or 0 in strides:
        return x.clone()
    size = offset + 1 + sum((length - 1) * stride for length, stride in zip(x.shape, strides, strict=True))
    return x.new_ones(size).as_strided(x.shape, strides, offset).copy_(x).detach()


class Case:
    """A backend with its plan for one problem and one set of lengths, and random inputs for it.

    `strides` are those of q, k and v in the model, and `packed` says that it passes them as one tensor.
    `wrap` applies the cell's compile mode and autocast.
    """

    def __init__(
        self,
        backend: Backend,
        problem: Problem,
        lengths: Lengths,
        strides: Strides | None = None,
        wrap: Wrapper | None = None,
        generator: torch.Generator | None = None,
        packed: bool = False,
    ) -> None:
        self.backend, self.problem, self.lengths = backend, problem, lengths
        self.generator = generator or torch.Generator(problem.device).manual_seed(0)
        self.strides = strides or (None, None, None)
        self.plan, self.use = backend.plan(problem, lengths), Use()
        # A CUDA graph cannot make a second call before the backward pass of the first.
        self.interleaves = problem.backward and not backend.under_cuda_graphs
        operator = attend_packed if packed else attend
        self.operator: Operator = wrap(operator) if wrap else operator
        visibility = Visibility(problem.pattern, lengths, problem.device)
        self.real, self.real_keys = visibility.real, visibility.real_keys

    def without_dropout(self) -> "Case":
        if not self.problem.pattern.dropout:
            return self
        steady = copy(self)
        steady.problem = replace(self.problem, pattern=replace(self.problem.pattern, dropout=0.0))
        steady.plan = self.backend.plan(steady.problem, self.lengths)
        return steady

    def used(self, use: Use) -> "Case":
        """The same case, with the backend used as a training uses it."""
        used = copy(self)
        used.use = use
        return used

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.problem.device, dtype=torch.float32)

    def random_inputs(self, sharpness: float = 1.0) -> Inputs:
        """`sharpness` multiplies the deviation of the scores that the pattern asks for."""
        problem, pattern = self.problem, self.problem.pattern
        rows, queries, keys = len(self.lengths.rows), self.lengths.width, self.lengths.keys
        q = self.normal(rows, queries, problem.heads, problem.qk_dim)
        k = self.normal(rows, keys, problem.kv_heads, problem.qk_dim)
        v = self.normal(rows, keys, problem.kv_heads, problem.v_dim)
        if (deviation := pattern.test_score_deviation) is None:
            q, k = q.exp(), k.exp()
        else:
            spread = (sharpness * deviation / problem.scale / problem.qk_dim**0.5) ** 0.5
            q, k = q * spread, k * spread
        output_gradient = self.normal(rows, queries, problem.heads, problem.v_dim) * self.real[..., None, None]
        operands = {operand.name: self._random_operand(operand) for operand in pattern.operands}
        q, k, v, output_gradient = (x.to(problem.dtype) for x in (q, k, v, output_gradient))
        return Inputs(q, k, v, output_gradient, operands)

    def _random_operand(self, operand: Operand) -> Tensor:
        lengths = self.lengths
        sizes = {"rows": len(lengths.rows), "heads": self.problem.heads, "queries": lengths.width, "keys": lengths.keys}
        shape = [sizes[axis] if isinstance(axis, str) else axis for axis in operand.shape]
        if operand.values == "mask":
            return self._random_mask(shape[0])
        if operand.values == "slopes":
            return alibi_slopes(shape[0], self.problem.device) * (self.normal(*shape) / 4).exp()
        if operand.values == "sinks":  # as heavy as all the keys of a query together
            pattern = self.problem.pattern
            return self.normal(*shape) / 2 + math.log(min(pattern.window or lengths.keys, lengths.max_seqlen))
        values = self.normal(*shape).to(torch.float32 if operand.weight else self.problem.dtype)
        if operand.values == "additive mask":
            return values.masked_fill(~self._random_mask(shape[0]), float("-inf"))
        return values

    def _random_mask(self, rows: int) -> Tensor:
        queries, keys, device = self.lengths.width, self.lengths.keys, self.problem.device
        diagonal = torch.arange(keys, device=device) == torch.arange(queries, device=device)[:, None] % keys
        return (self.normal(rows, 1, queries, keys) > 0) | diagonal

    def leaves(self, inputs: Inputs) -> list[Tensor]:
        """q, k and v as the backend gets them from the model."""
        tensors = zip((inputs.q, inputs.k, inputs.v), self.plan.orders, self.strides, self.use.offsets, strict=True)
        return [with_strides(order.enter(x), strides, offset) for x, order, strides, offset in tensors]

    def candidate(self, inputs: Inputs, *, between: Inputs | None = None, by_token: bool = False) -> dict[str, Tensor]:
        """The backend's results. With `between`, the call has another before and after it, as a layer has.

        `by_token` leaves out the gradients of trained operands, which are sums over all rows.
        """

        def other_layer() -> None:
            if between is not None:
                leaves = map(Tensor.requires_grad_, self.leaves(between), self.use.trained)
                self.operator(*leaves, self.plan, **(between.operands | self.trained_operands(between)))

        def operator(*arguments: Any, **operands: Tensor) -> Tensor:
            other_layer()
            output = self.operator(*arguments, **operands)
            other_layer()
            return output

        orders = dict(zip(_BY_TOKEN, (self.plan.order, *self.plan.orders), strict=True))
        leaves = self.leaves(inputs)
        results = self._run(operator, self.plan, leaves, inputs, self.use)
        results = {name: x for name, x in results.items() if name in _BY_TOKEN or not by_token}
        for name, leaf, order in zip("qkv", leaves, self.plan.orders, strict=True):
            if not leaf.equal(order.enter(getattr(inputs, name))):
                raise WrongError(f"it changes {name} in place, which the model may read again")
        for name, result in results.items():
            # Padding counts here: a NaN in it reaches the gradients of the weights.
            if not result.isfinite().all():
                raise WrongError(f"{name} holds NaN or infinity")
        return self._real_part({name: orders[name].leave(x) if name in orders else x for name, x in results.items()})

    @property
    def parts(self) -> list[slice]:
        """Rows for the oracle to take at a time. All at once, it would need several times the cell's own memory."""
        problem = self.problem
        if any(operand.trained for operand in problem.pattern.operands):
            return [slice(None)]  # such a gradient is a sum over all rows
        values = max(self.lengths.width, self.lengths.keys) * problem.heads * max(problem.qk_dim, problem.v_dim)
        step = max(1, _VALUES_IN_A_PART // values)
        return [slice(row, row + step) for row in range(0, len(self.lengths.rows), step)]

    @property
    def sample(self) -> list[slice]:
        """Like `parts`, but only the last row and the one with the longest document."""
        if any(operand.trained for operand in self.problem.pattern.operands):
            return self.parts
        rows = self.lengths.rows
        longest = max(range(len(rows)), key=lambda row: max(rows[row], default=0))
        return [slice(row, row + 1) for row in sorted({longest, len(rows) - 1})]

    def oracle(
        self,
        inputs: Inputs,
        rows: slice,
        dtype: torch.dtype = torch.float64,
        *,
        hold_normaliser: bool = False,
        kept: Kept | None = None,
    ) -> dict[str, Tensor]:
        oracle = Oracle(
            dtype, hold_normaliser=hold_normaliser, kept=kept and kept.take(rows), first_row=rows.start or 0
        )
        plan = oracle.plan(self.problem, self.lengths.take(rows))
        operands = {}
        for operand in self.problem.pattern.operands:
            x = inputs.operands[operand.name]
            x = x[rows] if operand.shape[0] == "rows" else x
            operands[operand.name] = x.double() if x.is_floating_point() and dtype == torch.float64 else x
        inputs = Inputs(inputs.q[rows], inputs.k[rows], inputs.v[rows], inputs.output_gradient[rows], operands)
        leaves = [x.to(dtype, copy=True) for x in (inputs.q, inputs.k, inputs.v)]
        return self._real_part(self._run(attend, plan, leaves, inputs, Use()), rows)

    def trained_operands(self, inputs: Inputs) -> dict[str, Tensor]:
        """Fresh leaves for the operands that get a gradient."""
        names = [operand.name for operand in self.problem.pattern.operands if operand.trained]
        return {name: inputs.operands[name].clone().requires_grad_(self.problem.backward) for name in names}

    def _run(self, function: Operator, plan: Plan, leaves: list[Tensor], inputs: Inputs, use: Use) -> dict[str, Tensor]:
        backward = self.problem.backward
        q, k, v = (x.requires_grad_(backward and needs) for x, needs in zip(leaves, use.trained, strict=True))
        trained = self.trained_operands(inputs)
        wanted = {DQ: q, DK: k, DV: v} | {f"the gradient of the {name}": x for name, x in trained.items()}
        wanted = {name: x for name, x in wanted.items() if x.requires_grad}
        with torch.set_grad_enabled(backward):
            output = function(q, k, v, plan, **(inputs.operands | trained))
        shape = (*q.shape[:3], v.shape[3])
        if not isinstance(output, Tensor) or output.shape != shape:
            got = f"has shape {list(output.shape)}" if isinstance(output, Tensor) else f"is a {type(output).__name__}"
            raise WrongError(f"{OUTPUT} {got}; the layout is [batch, tokens, heads, head_dim], here {list(shape)}")
        # Cloned, since a CUDA graph writes its next results to the same place.
        results = {OUTPUT: output.detach().clone()}
        if backward:
            if not output.requires_grad:
                raise WrongError(f"{DQ} is missing: {OUTPUT} is cut off from autograd")
            leaves = list(wanted.values())
            given = plan.order.enter(inputs.output_gradient, fill=0).to(output.dtype)
            output_gradient = with_strides(given, use.gradient_strides)
            if use.repeated:
                torch.autograd.grad(output, leaves, 2 * output_gradient, retain_graph=True, allow_unused=True)
            gradients = torch.autograd.grad(output, leaves, output_gradient, allow_unused=True, materialize_grads=True)
            results |= {name: gradient.clone() for name, gradient in zip(wanted, gradients, strict=True)}
            if not output_gradient.equal(given):
                raise WrongError(f"it changes the gradient of {OUTPUT} in place, which other layers may read again")
        return results

    def _real_part(self, results: dict[str, Tensor], rows: slice = slice(None)) -> dict[str, Tensor]:
        if self.lengths.of_keys.batching == "fixed":
            return results
        real = dict(zip(_BY_TOKEN, (self.real, self.real, self.real_keys, self.real_keys), strict=True))
        return {name: x * real[name][rows, :, None, None] if name in real else x for name, x in results.items()}


def step_arguments(case: Case, *, in_order: bool = True) -> tuple[dict[str, Any], Tensor]:
    """Random arguments for timing `attend`, with the model's strides, and a gradient for its output."""
    inputs = case.random_inputs()
    leaves = case.leaves(inputs) if in_order else [inputs.q, inputs.k, inputs.v]
    q, k, v = (leaf.requires_grad_(case.problem.backward) for leaf in leaves)
    gradient = case.plan.order.enter(inputs.output_gradient, fill=0) if in_order else inputs.output_gradient
    return {"q": q, "k": k, "v": v, "plan": case.plan, **inputs.operands, **case.trained_operands(inputs)}, gradient


def differentiate(output: Tensor, arguments: dict[str, Any], gradient: Tensor, *, again: bool = False) -> None:
    leaves = [x for x in arguments.values() if isinstance(x, Tensor) and x.requires_grad]
    torch.autograd.grad(output, leaves, gradient.to(output.dtype), retain_graph=again)
