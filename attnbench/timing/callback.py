"""attnbench's figures in anyone's Trainer."""

import math
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils._pytree import tree_leaves

from attnbench.profiling.memory import cuda_peak, most_taken
from attnbench.timing.peak_flops import peak_flops
from attnbench.timing.timer import Clock
from attnbench.workloads.flop_count import FlopCount, has_frozen_layers


@dataclass
class _Window:
    start: Any
    end: Any = None
    steps: int = 0
    tokens: Any = 0  # a tensor, where only the device knows
    flops: float = 0.0
    global_step: int = 0


class Throughput(Callback):
    """Logs `throughput/it_per_s`, `tokens_per_s`, `mfu` and `peak_memory_bytes` for this device, and keeps them in
    `history`. It never waits for the device: a window is logged once the device has passed its end.

    `every` and `warmup` count optimizer steps. `tokens(batch)` gives a batch's real tokens, and `flops(batch)` the
    FLOPs of its forward and backward pass; without them, both are counted where that can be done.
    """

    def __init__(
        self,
        every: int = 50,
        warmup: int = 10,
        tokens: Callable[[Any], int | Tensor] | None = None,
        flops: Callable[[Any], float] | None = None,
    ) -> None:
        if every < 1 or warmup < 1:
            raise ValueError(f"every and warmup must be at least 1, not {every} and {warmup}")
        self.every, self.warmup, self._tokens, self._flops = every, warmup, tokens or _tokens_in, flops
        self.history: list[dict[str, float]] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._device = device = pl_module.device
        precision = str(trainer.precision)
        dtype = torch.bfloat16 if "bf16" in precision else torch.float16 if "16" in precision else torch.float32
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            self._peak = peak_flops(dtype, device).flops_per_s
        self._clock, self._first_step, self._step = Clock(device), trainer.global_step, trainer.global_step
        self._open: _Window | None = None
        self._closed: deque[_Window] = deque()
        self._count: FlopCount | None = None
        self._counted: tuple[list[Any], float] | None = None
        self._may_count = self._flops is None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self._may_count:
            return
        self._may_count, self._batch_shapes = False, _shapes(batch)
        if has_frozen_layers(pl_module):
            _no_mfu("some weights are frozen")
        else:
            self._count = FlopCount().__enter__()  # type: ignore[no-untyped-call]

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if (count := self._stop_counting()) is None:
            return
        if torch._dynamo.convert_frame.output_codes.seen:
            _no_mfu("compiled code cannot be counted")
        elif count.unknown:
            _no_mfu(count.unknown)
        else:
            self._counted = (self._batch_shapes, 3.0 * count.total)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._stop_counting()

    def _stop_counting(self) -> FlopCount | None:
        count, self._count = getattr(self, "_count", None), None
        if count is not None:
            count.__exit__(None, None, None)
        return count

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._stop_counting()
        if window := self._open:
            window.tokens = window.tokens + self._tokens(batch)
            window.flops += self._flops_of(batch)
        if trainer.global_step == self._step:
            return  # gradients are still being accumulated
        self._step = trainer.global_step
        if window:
            window.steps += 1
        if window and window.steps >= self.every:
            self._close()
        if self._open is None and self._step - self._first_step >= self.warmup:
            self._open = _Window(self._clock.mark())
        self._report(trainer, wait=False)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking and trainer.state.fn == "fit":
            self._close()  # validation is no part of a training step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._open = None
        self._report(trainer, wait=True)

    def _flops_of(self, batch: Any) -> float:
        if self._flops:
            return self._flops(batch)
        return self._counted[1] if self._counted and self._counted[0] == _shapes(batch) else math.nan

    def _close(self) -> None:
        window, self._open = self._open, None
        if window and window.steps:
            if isinstance(window.tokens, Tensor):
                window.tokens = window.tokens.to("cpu", non_blocking=True)
            window.end, window.global_step = self._clock.mark(), self._step
            self._closed.append(window)

    def _report(self, trainer: Trainer, *, wait: bool) -> None:
        on_gpu = self._device.type == "cuda"
        if wait:
            self._clock.settled()
        while self._closed and self._clock.passed(self._closed[0].end):
            window = self._closed.popleft()
            seconds = self._clock.between(window.start, window.end) / 1000
            figures = {
                "it_per_s": window.steps / seconds,
                "tokens_per_s": float(window.tokens) / seconds,
                "mfu": window.flops / seconds / self._peak,
                "peak_memory_bytes": float(cuda_peak(self._device) if on_gpu else most_taken(self._device)),
            }
            known = {name: value for name, value in figures.items() if not math.isnan(value)}
            self.history.append({"step": window.global_step} | known)
            for logger in trainer.loggers:
                logger.log_metrics({f"throughput/{name}": x for name, x in known.items()}, step=window.global_step)


def _shapes(batch: Any) -> list[Any]:
    return [x.shape for x in tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch) if isinstance(x, Tensor)]


def _tokens_in(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        if isinstance(mask := batch.get("attention_mask"), Tensor) and mask.ndim == 2:
            return mask.count_nonzero()
        batch = batch.get("input_ids")
    first = batch[0] if isinstance(batch, tuple | list) and batch else batch
    return first.numel() if isinstance(first, Tensor) and first.dtype in (torch.int64, torch.int32) else math.nan


def _no_mfu(reason: str) -> None:
    warnings.warn(f"attnbench.Throughput gives no MFU, since {reason}. Pass flops=lambda batch: ...", stacklevel=2)
