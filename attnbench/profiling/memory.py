"""A process's own peak memory, and what it is made of."""

import resource
import sys
from collections.abc import Iterable

import torch
from torch import Tensor

from attnbench.attention.live_objects import live_objects
from attnbench.results.record import Footprint, Memory
from attnbench.workloads.base import Workload

_CUDA_CONTEXT = 1 << 30


def tensor_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def most_taken(device: torch.device) -> int:
    """The most that this process has taken from the device, whatever for."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) + _CUDA_CONTEXT
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def forget_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def footprint_at_rest(workload: Workload) -> Footprint:
    """Free the allocator's cache, and return the trial's footprint while it works and while it waits."""
    device, working = workload.device, most_taken(workload.device)
    if device.type != "cuda":
        return Footprint(working_bytes=working, waiting_bytes=working)
    torch.cuda.empty_cache()
    return Footprint(working_bytes=working, waiting_bytes=torch.cuda.memory_reserved(device) + _CUDA_CONTEXT)


def projected_footprint(workload: Workload, growth: float) -> Footprint:
    """Estimate a trial's footprint from a step without an optimizer on a batch `growth` times smaller."""
    device, weights = workload.device, tensor_bytes(workload.weights())
    if device.type != "cuda":
        working = round(most_taken(device) * growth) + 2 * weights
        return Footprint(working_bytes=working, waiting_bytes=working)
    waiting = 3 * weights + sum(workload.held_bytes()) + _CUDA_CONTEXT
    working = waiting + weights + round(max(0, torch.cuda.max_memory_allocated(device) - 2 * weights) * growth)
    return Footprint(working_bytes=working, waiting_bytes=working if workload.config.compile.cuda_graphs else waiting)


def lasting_parts(workload: Workload) -> Memory:
    """Count the memory that lives between steps. The result's `peak_bytes` is only the sum of those parts."""
    weights, optimizers = tensor_bytes(workload.weights()), workload.optimizers()
    states = [value for optimizer in optimizers for state in optimizer.state.values() for value in state.values()]
    optimizer = tensor_bytes(value for value in states if isinstance(value, Tensor))
    gradients = tensor_bytes(parameter for parameter in workload.weights() if parameter.requires_grad)
    on_cpu = _live_bytes() - workload.held_bytes()[1] if workload.device.type == "cpu" else 0
    return Memory(
        peak_bytes=max(weights + optimizer + workload.held_bytes()[0], on_cpu),
        weights_bytes=weights,
        gradients_bytes=gradients if workload.config.trains else 0,
        optimizer_bytes=optimizer,
    )


def _live_bytes() -> int:
    """All tensors that Python holds, such as a backend's workspace. No allocator keeps count of them on CPU."""
    tensors = live_objects(Tensor, torch.nn.Parameter)  # subclasses need have no storage
    storages = (
        x.untyped_storage()
        for x in tensors
        if x.is_cpu and torch._C._has_storage(x) and not torch._is_functional_tensor(x)
    )
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def cuda_peak(device: torch.device) -> int:
    """The most bytes in use since `forget_peak`."""
    # A replayed CUDA graph allocates nothing, so its pool counts whole.
    pools = [segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) != (0, 0)]
    replayed = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
    return int(min(torch.cuda.max_memory_reserved(device), torch.cuda.max_memory_allocated(device) + replayed))


def with_cuda_peak(parts: Memory, workload: Workload) -> Memory:
    device, spare = workload.device, workload.held_bytes()[1]
    peak, reserved = cuda_peak(device) - spare, torch.cuda.max_memory_reserved(device) - spare
    return parts.model_copy(update={"peak_bytes": peak, "reserved_bytes": reserved})


def require_within_limit(memory: Memory, limit: int | None) -> None:
    """Enforce `memory_limit` on CPU, where no allocator does."""
    if limit and memory.peak_bytes > limit:
        raise MemoryError(f"it peaks at {memory.peak_bytes >> 20} MiB, above the memory_limit of {limit >> 20} MiB")
