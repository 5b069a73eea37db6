"""Tries one batch size, for `batch_size: max`."""

from collections.abc import Iterator

from attnbench.processes.messages import CellJob
from attnbench.profiling.memory import lasting_parts, require_within_limit, with_cuda_peak
from attnbench.profiling.trace import traced
from attnbench.workloads.set_up import accepted_backend, set_up

# The allocator settles in the first few. Where lengths change, the peak is that of the fullest batch.
_STEPS = {"fixed": 3, "padded": 16, "packed": 6}


def peak_bytes(job: CellJob) -> int:
    """Try one batch size for a few real steps. This raises what a trial would raise if they do not fit."""
    workload = set_up(job)
    config, device, peaks = workload.config, workload.device, []
    workload.use(accepted_backend(workload))
    workload.open_batches(config.train.seed)()

    def steps() -> Iterator[None]:
        for _ in range(workload.starting_steps):
            yield
        parts, count = lasting_parts(workload), _STEPS[config.data.batching]
        if device.type == "cuda":
            for _ in range(count):
                yield
            peaks.append(with_cuda_peak(parts, workload).peak_bytes)
        else:
            trace = yield from traced(device, count - 1)
            peaks.append(parts.peak_bytes + trace.rise_bytes)
            require_within_limit(parts.model_copy(update={"peak_bytes": peaks[0]}), config.memory_limit)

    workload.run(steps())
    return peaks[0]
