"""A process's own peak memory, and what it is made of."""

import resource
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from attnbench.loop.trainer import Feed, loop_for
from attnbench.profiling.trace import traced
from attnbench.results.record import Footprint, Memory
from attnbench.workloads.build import accepted_backend
from attnbench.workloads.model import Subject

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


def footprint_at_rest(subject: Subject) -> Footprint:
    """Gives back what the allocator only keeps for the next step."""
    device, working = subject.device, most_taken(subject.device)
    if device.type != "cuda":
        return Footprint(working_bytes=working, waiting_bytes=working)
    torch.cuda.empty_cache()
    return Footprint(working_bytes=working, waiting_bytes=torch.cuda.memory_reserved(device) + _CUDA_CONTEXT)


def projected_footprint(subject: Subject, growth: float) -> Footprint:
    """A trial's, judged from a step without an optimizer on a batch `growth` times smaller."""
    device, weights = subject.device, tensor_bytes(subject.module.parameters())
    if device.type != "cuda":
        working = round(most_taken(device) * growth) + 2 * weights
        return Footprint(working_bytes=working, waiting_bytes=working)
    waiting = 3 * weights + sum(subject.held_bytes()) + _CUDA_CONTEXT
    working = waiting + weights + round(max(0, torch.cuda.max_memory_allocated(device) - 2 * weights) * growth)
    return Footprint(working_bytes=working, waiting_bytes=working if subject.config.compile.cuda_graphs else waiting)


def lasting_parts(subject: Subject, optimizers: Iterable[Optimizer]) -> Memory:
    """With a peak of only what lives between steps."""
    module = subject.module
    weights = tensor_bytes([*module.parameters(), *module.buffers()])
    states = [value for optimizer in optimizers for state in optimizer.state.values() for value in state.values()]
    optimizer = tensor_bytes(value for value in states if isinstance(value, Tensor))
    gradients = tensor_bytes(parameter for parameter in module.parameters() if parameter.requires_grad)
    return Memory(
        peak_bytes=weights + optimizer + subject.held_bytes()[0],
        weights_bytes=weights,
        gradients_bytes=gradients if subject.config.trains else 0,
        optimizer_bytes=optimizer,
    )


def cuda_peak(device: torch.device) -> int:
    """Since `torch.cuda.reset_peak_memory_stats`."""
    # A replayed CUDA graph allocates nothing, so its pool counts whole.
    pools = [segment for segment in torch.cuda.memory_snapshot() if tuple(segment["segment_pool_id"]) != (0, 0)]
    replayed = sum(segment["total_size"] - segment["allocated_size"] for segment in pools)
    return int(min(torch.cuda.max_memory_reserved(device), torch.cuda.max_memory_allocated(device) + replayed))


def with_cuda_peak(parts: Memory, subject: Subject) -> Memory:
    device, spare = subject.device, subject.held_bytes()[1]
    peak, reserved = cuda_peak(device) - spare, torch.cuda.max_memory_reserved(device) - spare
    return parts.model_copy(update={"peak_bytes": peak, "reserved_bytes": reserved})


def require_within_limit(memory: Memory, limit: int | None) -> None:
    """On CPU, where no allocator enforces it."""
    if limit and memory.peak_bytes > limit:
        raise MemoryError(f"it peaks at {memory.peak_bytes >> 20} MiB, above the memory_limit of {limit >> 20} MiB")


# The allocator settles in the first few. Where lengths change, the peak is that of the fullest batch.
_STEPS = {"fixed": 3, "padded": 16, "packed": 6}


def peak_bytes(subject: Subject) -> int:
    """Of a few real steps. Raises what a trial would raise if they do not fit."""
    config, device = subject.config, subject.device
    subject.use(accepted_backend(subject))
    loop, peaks = loop_for(subject, Feed(subject.batches(config.train.seed))), []

    def steps() -> Iterator[None]:
        for _ in range(subject.starting_steps):
            yield
        parts, count = lasting_parts(subject, loop.optimizers), _STEPS[config.data.batching]
        if device.type == "cuda":
            for _ in range(count):
                yield
            peaks.append(with_cuda_peak(parts, subject).peak_bytes)
        else:
            trace = yield from traced(device, count - 1)
            peaks.append(parts.peak_bytes + trace.rise_bytes)
            require_within_limit(parts.model_copy(update={"peak_bytes": peaks[0]}), config.memory_limit)

    loop.run(steps())
    return peaks[0]
