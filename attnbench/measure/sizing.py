"""Tries one batch size, for `batch_size: max`."""

from collections.abc import Iterator

from attnbench.measure.cell import accepted_backend
from attnbench.measure.memory import lasting_parts, require_within_limit, with_cuda_peak
from attnbench.measure.trace import traced
from attnbench.training.loop import Feed
from attnbench.training.plain_loop import loop_for
from attnbench.training.subject import Subject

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
