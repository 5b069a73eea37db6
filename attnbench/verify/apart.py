"""Does attnbench's own work inside a script's process, so that neither disturbs the other."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Result = TypeVar("Result")
_ALL_SDPA_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def apart_from_the_script(device: torch.device, work: Callable[[], Result]) -> Result:
    """Do some work inside a script's process, without moving its random state.

    A new thread has none of the script's autocast, grad mode or checkpointing hooks.
    """

    def run() -> Result:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []), sdpa_kernel(_ALL_SDPA_KERNELS):
            return work()

    if device.type == "cuda":
        torch.cuda.synchronize(device)  # the thread has another stream, if the script has chosen one
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
