"""How far a row's loss, gradients and state may be from those of `as_is`.

There is no exact result to compare both with, since a script's model may not run in float64.

- A row of the script's own precision may differ by a few roundings. If it differs by more, `as_is` is repeated with a
  rounding error after each of its layers, and the row may differ by a few times what that does.
- That test would excuse a model whose sums cancel. So a row in lower precision has fixed bounds, and gets
  more only if such errors change a *choice* of the model's, such as a token's expert or a sampled action.
- A small weight's gradient, such as that of a critic's bias, can come near zero in one batch, and then any error is
  large beside it. So if only single weights are out of bounds in lower precision, another batch decides.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnbench.attention.check.tolerance import epsilon
from attnbench.changes.model import MODEL
from attnbench.nested import map_tensors, tensors_in
from attnbench.results.record import Habits
from attnbench.script.against_as_is.passes import Outcome

_LOSS, _ALL_GRADIENTS, _GRADIENT_OF = "the loss", "the whole gradient", "the gradient of "
_FACTOR = 3
_ROUNDINGS = 4
_TYPICAL = 0.1  # of the typical gradient; one that is far smaller is mostly rounding, as that of the keys' bias


class Bounds(NamedTuple):
    """Each as a share of the size of what it bounds."""

    loss: float
    whole: float
    each: float  # weight's gradient, and each part of the state

    @classmethod
    def of_rounding(cls, rounding: float) -> "Bounds":
        return cls(*[_ROUNDINGS * rounding] * 3)


# docs/benchmarks.md has what sound models need of these.
IN_LOWER_PRECISION = Bounds(loss=0.02, whole=0.2, each=0.5)


class Difference(NamedTuple):
    what: str
    share: float  # of its tolerance
    relative: float  # to its size
    is_of_single_weights: bool = False  # nothing else is out of bounds, and all is finite


def rounding_of(script: Habits) -> float:
    if "16" in script.precision:
        return epsilon(torch.bfloat16 if script.precision.startswith("bf16") else torch.float16)
    has_convolutions = any(isinstance(x, nn.modules.conv._ConvNd) for y in MODEL.roots for x in y.module.modules())
    in_tf32 = script.device == "cuda" and (script.tf32 or has_convolutions)  # cuDNN uses it by default
    return epsilon(torch.float16 if in_tf32 else torch.float32)


@dataclass
class Reference:
    """The outcome of `as_is`, and how far its own repetitions are from that."""

    outcome: Outcome
    sizes: dict[str, float]
    scatter: dict[str, float]
    drift: float  # of the whole gradient between two like passes, as a share of it

    @classmethod
    def of(cls, outcome: Outcome, again: Outcome, weights: dict[str, Tensor]) -> "Reference":
        gradients = outcome.gradients
        whole = _norm(gradients.values())
        typical = whole / math.sqrt(max(1, sum(x.numel() for x in gradients.values())))
        # A loss can be near zero by construction. What a change of the weights would do to it is a size too.
        slope = _norm(x * _like(x, weights[name]) for name, x in gradients.items() if not weights[name].is_complex())
        sizes = {_LOSS: _norm(outcome.losses) + slope, _ALL_GRADIENTS: whole}
        for name, x in gradients.items():
            sizes[_GRADIENT_OF + name] = _norm([x]) + _TYPICAL * typical * math.sqrt(x.numel())
        # A number that differs each time, such as a time, is no part of the model.
        steady = (name for name, x in outcome.state.items() if x.ndim or torch.equal(x, again.state.get(name, x + 1)))
        sizes |= {f"the value of {name}": _norm([outcome.state[name].nan_to_num(0, 0, 0)]) for name in steady}
        scatter = _distances(again, outcome)
        return cls(outcome, sizes, scatter, scatter[_ALL_GRADIENTS] / whole if whole else math.inf)

    def distances_of(self, other: Outcome) -> dict[str, float]:
        return {what: x for what, x in _distances(other, self.outcome).items() if x < math.inf}

    def share_of_the_gradient(self, distances: dict[str, float]) -> float:
        return distances.get(_ALL_GRADIENTS, 0) / self.sizes[_ALL_GRADIENTS]

    def largest_difference(self, found: Outcome, bounds: Bounds, scatter: dict[str, float]) -> Difference:
        # Where the loss could not be followed, the model's outputs stand for it, and their errors do not average out.
        differences, of_the_loss = [], bounds.loss if all(x.numel() == 1 for x in found.losses) else bounds.whole
        for what, error in _distances(found, self.outcome).items():
            if (size := self.sizes.get(what)) is not None:
                bound = {_LOSS: of_the_loss, _ALL_GRADIENTS: bounds.whole}.get(what, bounds.each)
                allowed = bound * size + _FACTOR * scatter.get(what, 0)
                differences.append(Difference(what, _ratio(error, allowed), _ratio(error, size)))
        beyond = [each for each in differences if each.share > 1]
        are_single = all(each.what.startswith(_GRADIENT_OF) and each.share < math.inf for each in beyond)
        return max(differences, key=lambda each: each.share)._replace(is_of_single_weights=are_single)


def _like(x: Tensor, weight: Tensor) -> Tensor:
    return getattr(weight, "_local_tensor", weight).detach().to(x)


def _ratio(error: float, size: float) -> float:
    return 0.0 if not error else error / size if size and error < math.inf else math.inf


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(x, dtype=torch.float64)) for x in tensors))


def _distance(found: Tensor, true: Tensor) -> float:
    if found.shape != true.shape:
        return math.inf
    if math.isfinite(distance := _norm([found - true])):
        return distance
    is_same = (found == true) | (found.isnan() & true.isnan())  # a mask holds infinities
    distance = _norm([(found - true).masked_fill(is_same, 0)])
    return math.inf if math.isnan(distance) else distance


def _distances(found: Outcome, true: Outcome) -> dict[str, float]:
    each = {_GRADIENT_OF + name: _distance(found.gradients[name], x) for name, x in true.gradients.items()}
    # A cache that compiled code leaves empty is no fault unless it shows in the gradients.
    state = {f"the value of {x}": _distance(found.state[x], true.state[x]) for x in true.state.keys() & found.state}
    loss = math.hypot(*map(_distance, found.losses, true.losses))
    return {_LOSS: loss, _ALL_GRADIENTS: math.hypot(*each.values())} | each | state


@contextmanager
def with_other_rounding(rounding: float, seed: int) -> Iterator[None]:
    """Meanwhile, each of the model's layers makes a random error of that size. The model must run uncompiled."""

    def disturbed(x: Tensor) -> Tensor:
        if not x.is_floating_point() or type(x) is not Tensor or x.layout != torch.strided:
            return x
        # The same in a pass that checkpointing repeats.
        generator = torch.Generator(x.device).manual_seed(seed + x.numel())
        noise = torch.empty(x.shape, device=x.device).normal_(1, rounding, generator=generator)
        return (x * noise).to(x.dtype)

    def hook(module: nn.Module, inputs: Any, output: Any) -> Any:
        return map_tensors(disturbed, output)

    with ExitStack() as hooks:
        for module in {x for root in MODEL.roots for x in root.module.modules()}:
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_hook(hook))
        yield


class Choices(TorchFunctionMode):
    """Notes the whole numbers that are made from real ones, as by `topk` and `multinomial`."""

    def __init__(self) -> None:
        super().__init__()
        self._made: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # flex_attention traces itself, also where compiling is off
            return function(*args, **(kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            self._made += [x.cpu().clone() for x in tensors_in(result) if x.dtype in (torch.int32, torch.int64)]
        return result

    def are_those_of(self, other: "Choices") -> bool:
        return len(self._made) == len(other._made) and all(map(torch.equal, self._made, other._made))
