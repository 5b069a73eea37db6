"""The global random generators that users' code draws from: Python's, NumPy's and torch's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


def seed_all(seed: int) -> None:
    # NumPy takes 32 bits, and seeds that differ only above them must not collapse.
    seed = seed if seed < 2**32 else int(np.random.SeedSequence(seed).generate_state(1)[0])
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)


def torch_state(device: torch.device) -> list[Tensor]:
    if device.type == "cuda":
        return [torch.get_rng_state(), torch.cuda.get_rng_state(device)]
    return [torch.get_rng_state()]


def restore_torch(state: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(state[0].clone())
    if device.type == "cuda" and len(state) > 1:
        torch.cuda.set_rng_state(state[1].clone(), device)


def _device_in_use() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_initialized() else "cpu")


def states() -> tuple[Any, ...]:
    return random.getstate(), np.random.get_state(), torch_state(_device_in_use())


def restore(python: Any, numpy: Any, of_torch: list[Tensor]) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    restore_torch(of_torch, _device_in_use())


@contextmanager
def kept() -> Iterator[None]:
    """Undo all draws that are made inside."""
    before = states()
    try:
        yield
    finally:
        restore(*before)


def besides_torch() -> dict[str, Any]:
    """Python's and NumPy's states as plain values, which a checkpoint can hold."""
    name, key, *rest = np.random.get_state(legacy=True)
    return {"python": random.getstate(), "numpy": (name, np.asarray(key).tolist(), *rest)}


def restore_besides_torch(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def fingerprint() -> Any:
    """It changes with every draw."""
    return besides_torch(), [x.tolist() for x in torch_state(_device_in_use())]
