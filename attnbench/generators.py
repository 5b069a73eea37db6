"""The global random generators that users' code draws from: Python's, NumPy's and torch's."""

import random
from typing import Any

import numpy as np
import torch
from torch import Tensor


def seed_all(seed: int) -> None:
    # NumPy takes 32 bits, and seeds that differ only above them must not collapse.
    seed = seed if seed < 2**32 else int(np.random.SeedSequence(seed).generate_state(1)[0])
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)


def states() -> tuple[Any, ...]:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu


def restore(python: Any, numpy: Any, on_host: Tensor, on_gpu: Tensor | None) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(on_host)
    if on_gpu is not None:
        torch.cuda.set_rng_state(on_gpu)


def besides_torch() -> dict[str, Any]:
    """Python's and NumPy's states as plain values, which a checkpoint can hold."""
    name, key, *rest = np.random.get_state(legacy=True)
    return {"python": random.getstate(), "numpy": (name, np.asarray(key).tolist(), *rest)}


def restore_besides_torch(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])


def fingerprint() -> Any:
    """It changes with every draw."""
    return besides_torch(), [x.tolist() for x in states() if isinstance(x, Tensor)]
