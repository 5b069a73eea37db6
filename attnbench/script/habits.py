"""Reads off a running script what it does by itself, of all that a row could change."""

import time
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch._inductor import config as inductor
from torch.optim import Optimizer

from attnbench.changes.model import MODEL
from attnbench.config.schema import TUNING_OPTIONS
from attnbench.results.record import Habits
from attnbench.script.wrapping import wrap
from attnbench.settings import CompileMode
from attnbench.source_lines import is_inside_compiled_code

_NAMES = {torch.bfloat16: "bf16", torch.float16: "16", torch.float32: "32", torch.float64: "64"}
_SIDE, _REPEATS, _CLEAR_GAIN = 256, 4, 1.3
_GOOD_PART = 0.1
_TUNINGS = (*TUNING_OPTIONS, "triton.cudagraphs")


class OwnCompiling:
    """Whether the script compiles its model or its attention, and how. Make it before the script does so."""

    def __init__(self) -> None:
        self._modes: list[CompileMode] = []  # of each call to torch.compile
        self._has_tuned = self._has_compiled_a_call = False
        wrap(torch, "compile", self._compile)

    def _compile(self, compile: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        mode = str(named.get("mode") or "default")
        if named.get("backend", "inductor") != "inductor":
            self._modes.append("aot_eager")
        elif mode in ("reduce-overhead", "max-autotune"):
            self._modes.append(mode)  # type: ignore[arg-type]
        else:
            self._modes.append("inductor")
        self._has_tuned |= mode != "default" or any(map((named.get("options") or {}).get, _TUNINGS))
        return compile(*arguments, **named)

    def note_a_call(self) -> None:
        """Call this in an attention call, while compiling is switched off."""
        self._has_compiled_a_call |= is_inside_compiled_code()

    @property
    def mode(self) -> CompileMode:
        if not self._has_compiled_a_call and not MODEL.is_compiled:
            return "eager"
        # flex_attention compiles itself with a backend that generates no code.
        return next((mode for mode in self._modes if mode != "aot_eager"), "aot_eager" if self._modes else "inductor")

    @property
    def is_tuned(self) -> bool:
        """With autotuning or CUDA graphs."""
        return self._has_tuned or any(attrgetter(*_TUNINGS)(inductor))


def habits_of(optimizers: Iterable[Optimizer], compile_mode: CompileMode, device: torch.device) -> Habits:
    """Call this once `MODEL` has been found."""
    groups = [group for each in optimizers if isinstance(each, torch.optim.Adam) for group in each.param_groups]
    return Habits(
        device=device.type,
        compile=compile_mode,
        compiles_its_model=MODEL.is_compiled,
        precision=_precision(),
        tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
        fused_optimizer=all(group.get("fused") for group in groups) if groups else None,
        why_no_model=_why_no_model(),
        has_pointwise_convolutions=_share_of_pointwise_convolutions() > _GOOD_PART,
        parts=MODEL.parts(),
    )


def _share_of_pointwise_convolutions() -> float:
    """Of the model's weights. Many transformers for time series and speech write their linear layers so."""
    modules = {module for root in MODEL.roots for module in root.module.modules()}
    convolutions = (x for x in modules if isinstance(x, nn.Conv1d | nn.Conv2d | nn.Conv3d) and x.groups == 1)
    pointwise = (x for x in convolutions if {*x.kernel_size, *x.stride} == {1})
    in_all = sum(weight.numel() for weight in MODEL.weights().values())
    return sum(x.in_channels * x.out_channels for x in pointwise) / max(1, in_all)


def _precision() -> str:
    if lower := sorted(_NAMES[dtype] for dtype in MODEL.autocast_dtypes - {torch.float32}):
        return f"{lower[0]}-mixed"
    others = sorted({_NAMES[x.dtype] for x in MODEL.weights().values() if x.dtype in _NAMES} - {"32"})
    return f"{others[0] if others else 32}-true"


def _why_no_model() -> str | None:
    if MODEL.has_replicas:
        return "nn.DataParallel copies the model in every step. Use DistributedDataParallel"
    return None if MODEL.roots else "the script's steps call no nn.Module with weights, other than by TorchScript"


def bf16_is_quicker(device: torch.device) -> bool:
    """Most CPUs and older GPUs only emulate it."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return _matmul_seconds(torch.float32) > _CLEAR_GAIN * _matmul_seconds(torch.bfloat16)


def _matmul_seconds(dtype: torch.dtype) -> float:
    x, times = torch.ones(_SIDE, _SIDE, dtype=dtype, device="cpu"), []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        x @ x
        times.append(time.perf_counter() - began)
    return min(times)
