"""Watches torch.compile in this process."""

import time
from pathlib import Path
from typing import Any

import torch

from attnbench.results.record import CodeEvent, Compile


class CompileLog:
    def __init__(self) -> None:
        self.seconds = 0.0
        self.events = 0  # tracing, code generation, autotuning, recording a CUDA graph
        self._recompiled: set[str] = set()
        self._started = 0.0
        torch._dynamo.callback_handler.register_start_callback(self._start)
        torch._dynamo.callback_handler.register_end_callback(self._end)

    def _start(self, event: Any) -> None:
        self.events += 1
        self._started = time.perf_counter()
        # An id is frame/attempt.
        if event.callback_trigger.name == "DYNAMO" and not event.compile_id.endswith("/0"):
            self._recompiled.add(event.compile_id)

    def _end(self, event: Any) -> None:
        self.seconds += time.perf_counter() - self._started

    def summary(self) -> Compile:
        breaks = {}
        for reason in torch._dynamo.graph_break_reasons:
            frame = reason.user_stack[-1]
            where = f"{Path(frame.filename).name}:{frame.lineno}"
            breaks[where] = CodeEvent(where=where, reason=reason.reason.strip().partition("\n")[0])
        return Compile(
            seconds=self.seconds,
            graph_breaks=len(breaks),
            recompiles=len(self._recompiled),
            fullgraph=not breaks,
            breaks=list(breaks.values()),
        )
