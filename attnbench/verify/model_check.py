"""The second part of the check: the model's gradients, against the same weights in fp32 with plain attention.

`candidate_of` takes one batch's gradients as the cell computes them. `check_model` takes them again with the plain
formula: in fp32 for the truth, and in the cell's precision for the error that rounding alone makes. Each parameter may
be off by a few times that error. Where that test fails or sees too little, each attention call is compared as well.
Attention that the model writes out keeps its own lines in the truth, so that a wrong reading of them shows.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, Plan
from attnbench.attention.check.case import WrongError, circumstances
from attnbench.attention.check.oracle import Oracle
from attnbench.attention.check.tolerance import epsilon, times
from attnbench.attention.intercept.written_out.places import as_written
from attnbench.data.batch import Batch
from attnbench.errors import InputError
from attnbench.generators import seed_all, torch_state
from attnbench.loop.precision import PRECISIONS, exact_frequencies
from attnbench.models.fast.loss import plain_loss
from attnbench.verify.live_calls import Compared, Watching
from attnbench.verify.noise import same_draws
from attnbench.workloads.base import AsIs
from attnbench.workloads.model import ModelWorkload
from attnbench.workloads.model_state import state_kept

Gradients = dict[str, Tensor]
Pieces = list[tuple[Batch, float]]

_FACTOR = 3
_FP16_SCALES = (2.0**14, 2.0**10, 2.0**5, 1.0)
_NUDGE = 0.02  # GPT-2's deviation for new weights
_PERTURBED_PASSES = 8
_BLIND = 0.1  # a plain formula that is this far off, for its size, leaves a tolerance that hides real faults
_DRIFT = 0.25  # of the plain formula's error, between two of its passes


def nudge_zeros(workload: ModelWorkload) -> None:
    """Randomise weights that start at zero, as in adaLN-Zero and LoRA, which would keep all gradient from attention."""
    generator = torch.Generator().manual_seed(0)
    trained = [parameter for parameter in workload.module.parameters() if parameter.requires_grad]
    with torch.no_grad():
        for parameter, is_set in zip(trained, torch.stack([x.any() for x in trained]).tolist(), strict=True):
            if not is_set:
                parameter.copy_(_NUDGE * torch.randn(parameter.shape, generator=generator))


@contextmanager
def from_one_state(workload: ModelWorkload, *, noisy: bool, goes_on: bool = False) -> Iterator[None]:
    """Give a pass the random state and the model's state that every other pass of the check gets."""
    seed_all(0)
    with ExitStack() as stack:
        # The steps that compile go on from one another, since state that changes can make a training recompile.
        if not goes_on:
            stack.enter_context(state_kept(workload.module))
        if noisy:
            stack.enter_context(same_draws())
        yield


def gradients(workload: ModelWorkload, pieces: Pieces, *, noisy: bool = False, goes_on: bool = False) -> Gradients:
    """Compute the weights' gradients, as fp32. For fp16, the loss is scaled as far as stays finite."""
    parameters = {name: p for name, p in workload.module.named_parameters() if p.requires_grad}
    for scale in _FP16_SCALES if workload.precision.compute == torch.float16 else (1.0,):
        total: Gradients = {}
        for piece, weight in pieces:
            arguments = workload.arguments(piece)
            with from_one_state(workload, noisy=noisy, goes_on=goes_on):
                with workload.precision.autocast(workload.device):
                    loss = workload.loss(arguments)
                if not loss.requires_grad:
                    raise InputError(f"its loss has no gradient. {workload.why_no_gradient()}", key="model.name")
                (loss * (weight * scale)).backward()
            for name, parameter in parameters.items():
                gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                total[name] = gradient.float() / scale + total.get(name, 0)
                parameter.grad = None
        if torch.stack([gradient.isfinite().all() for gradient in total.values()]).all():
            break
    return total


@dataclass(frozen=True)
class Candidate:
    """The gradients that a cell computes, as it is timed but without dropout."""

    batch: Batch
    gradients: Gradients
    noisy: bool  # the model draws random numbers even so, as a diffusion model does


def candidate_of(workload: ModelWorkload, batch: Batch) -> Candidate:
    for is_second_try in (False, True):
        if is_second_try:
            workload.module.eval()  # only now, since it is another graph than the one that is timed
        workload.rehearse(batch)
        found = gradients(workload, [(batch, 1.0)])
        if not _has_drawn(workload.device):
            return Candidate(batch, found, noisy=False)
    torch.compiler.reset()
    return Candidate(batch, gradients(workload, [(batch, 1.0)], noisy=True), noisy=True)


def _has_drawn(device: torch.device) -> bool:
    after = torch_state(device)
    torch.manual_seed(0)
    return not all(map(torch.equal, after, torch_state(device)))


class _PerturbedOracle(Oracle):
    """The plain formula, with other rounding errors in each pass."""

    def __init__(self, seed: int) -> None:
        super().__init__(dtype=None)
        self.seed = seed

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        output, generator = super().call(q, k, v, plan), torch.Generator(q.device).manual_seed(self.seed)
        noise = torch.empty(output.shape, device=q.device).normal_(generator=generator)
        return (output * (1 + epsilon(q.dtype) * noise)).to(output.dtype)


def check_model(workload: ModelWorkload, candidate: Candidate) -> float:
    """Return the largest error as a share of its tolerance, or raise WrongError."""
    whole = [(candidate.batch, 1.0)]
    pieces = whole if candidate.noisy else workload.pieces(candidate.batch) or whole

    def reference(backend: Backend) -> Gradients:
        workload.use(backend)
        with torch.compiler.set_stance("force_eager"), plain_loss():
            return gradients(workload, pieces, noisy=candidate.noisy)

    plain = reference(Oracle(dtype=None))
    # State that cannot be put back, such as a generator of the model's own, would pass for rounding.
    drift = math.hypot(*_distances(reference(Oracle(dtype=None)), plain).values()) if workload.is_users_code else 0.0
    with in_fp32(workload):
        # In an fp32 cell, the plain formula's error would otherwise be zero by definition.
        watching = Watching(Oracle(torch.float64 if workload.config.precision == "32-true" else torch.float32))
        truth = exact = reference(watching)
        if workload.swaps_written_out:
            with as_written():
                truth = reference(watching.backend)
    reached = [flag is not None and bool(flag) for flag in watching.reached]
    if reached and not any(reached):
        raise InputError(f"no gradient of its loss reaches attention. {workload.why_no_gradient()}", key="model.name")
    rounding = _distances(plain, exact)
    worst, share = _worst(workload, candidate.gradients, truth, rounding)
    sizes = _distances(dict.fromkeys(truth, torch.zeros(())), truth)
    error = math.hypot(*rounding.values())
    sees_all = all(reached) and error < _BLIND * math.hypot(*sizes.values()) and drift <= _DRIFT * error
    if share <= 1 and sees_all:
        return share
    # A model that routes tokens to experts, or rounds them to codes, can turn one rounding error into a large one.
    # So its tolerance is what other rounding errors do to it, and each call is compared by itself as well.
    for seed in range(_PERTURBED_PASSES if math.isfinite(share) else 0):
        if share > 1:
            perturbed = _distances(reference(_PerturbedOracle(seed)), exact)
            rounding = {name: max(rounding[name], perturbed[name]) for name in rounding}
            worst, share = _worst(workload, candidate.gradients, truth, rounding)
    if share > 1:
        fault = "is not finite" if math.isinf(share) else f"is off by {times(share)} the tolerance"
        if truth is not exact and _worst(workload, exact, truth, rounding)[1] > 1:
            fault += ". That is not the backend's fault: the attention that is written out was misread. Use as_is"
        raise WrongError(f"in the model, the gradient of {worst} {fault}")
    if isinstance(workload.backend, AsIs):
        return share
    few = [(workload.cut(candidate.batch), 1.0)]
    of_the_calls = check_live_calls(workload, workload.backend, lambda: gradients(workload, few, noisy=candidate.noisy))
    return max(share, of_the_calls)


def check_forward(workload: ModelWorkload, batch: Batch) -> float | None:
    """For a cell without gradients, compare each attention call on the model's own activations."""
    if isinstance(workload.backend, AsIs):
        return None
    return check_live_calls(workload, workload.backend, lambda: workload.step(batch))


def _distances(found: Gradients, truth: Gradients) -> dict[str, float]:
    return dict(zip(truth, torch.stack([(found[name] - truth[name]).norm() for name in truth]).tolist(), strict=True))


def _worst(
    workload: ModelWorkload, found: Gradients, truth: Gradients, rounding: dict[str, float]
) -> tuple[str, float]:
    """Give the parameter whose gradient's error is the largest share of its tolerance, and that share."""
    sizes, errors = _distances(dict.fromkeys(truth, torch.zeros(())), truth), _distances(found, truth)
    typical = math.hypot(*sizes.values()) / math.sqrt(sum(gradient.numel() for gradient in truth.values()))
    if not 0 < typical < math.inf:
        raise RuntimeError(f"the check cannot run: with plain attention in fp32, the gradients' RMS is {typical}")
    eps, shares = epsilon(workload.precision.compute), {}
    for name, true in truth.items():
        floor = eps * (sizes[name] + 0.1 * typical * math.sqrt(true.numel()))
        share = errors[name] / (_FACTOR * rounding[name] + floor)
        shares[name] = math.inf if math.isnan(share) else share
    return max(shares.items(), key=lambda item: item[1])


@contextmanager
def in_fp32(workload: ModelWorkload) -> Iterator[None]:
    precision, matmuls = workload.precision, torch.get_float32_matmul_precision()
    workload.precision = PRECISIONS["32-true"]
    # A table that the model has cached in a plain attribute is no buffer, so `float` does not reach it.
    cached = [
        (vars(module), name, x)
        for module in workload.module.modules()
        for name, x in vars(module).items()
        if isinstance(x, Tensor) and x.dtype == precision.weights != torch.float32
    ]
    for attributes, name, x in cached:
        attributes[name] = x.float()
    workload.module.float()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        workload.precision = precision
        for attributes, name, x in cached:
            attributes[name] = x
        with exact_frequencies(workload.module):
            workload.module.to(precision.weights)
        torch.set_float32_matmul_precision(matmuls)


def check_live_calls(workload: ModelWorkload, backend: Backend, step: Callable[[], object]) -> float:
    """Return the largest error in an uncompiled `step` as a share of its tolerance, or raise WrongError."""
    workload.use(compared := Compared(backend, with_gradients=not workload.takes_gradients_itself))
    with workload.uncompiled():
        step()
    with circumstances("in the model"):
        return compared.largest_share()
