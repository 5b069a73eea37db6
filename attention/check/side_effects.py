"""A backend must leave torch's random state alone, or the rest of the training draws other numbers."""

import torch
from torch import Tensor

from attnbench.attention.check.case import Case, WrongError


def check_random_state(case: Case) -> None:
    """With dropout it may advance the state. Call this once the backend has compiled and tuned."""
    device, inputs = case.problem.device, case.random_inputs()
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[torch.empty(0, device=device).get_device()])

    def before_and_after(seed: int) -> list[tuple[Tensor, Tensor]]:
        states = [generator.manual_seed(seed).get_state() for generator in generators]
        case.candidate(inputs)
        return [(state, generator.get_state()) for state, generator in zip(states, generators, strict=True)]

    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        runs = [before_and_after(seed) for seed in (1, 1, 2)]
    for (before, after), (_, again), (_, from_another) in zip(*runs, strict=True):
        if after.equal(from_another):
            raise WrongError("it sets torch's random state, so every step would draw the same numbers")
        # A change that does not repeat is another thread's, such as a loader's.
        if not case.problem.pattern.dropout and not after.equal(before) and after.equal(again):
            raise WrongError("it moves torch's random state, although the call has no dropout")
