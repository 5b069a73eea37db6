"""Saves and restores torch's random generators."""

import torch
from torch import Tensor


def random_state(device: torch.device) -> list[Tensor]:
    if device.type == "cuda":
        return [torch.get_rng_state(), torch.cuda.get_rng_state(device)]
    return [torch.get_rng_state()]


def set_random_state(state: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0].clone())
    if device.type == "cuda" and len(state) > 1:
        torch.cuda.set_rng_state(state[1].clone(), device)
