"""Watches torch.compile in this process, through the logs that TORCH_LOGS would print."""

import logging
import re
import time
from collections.abc import Container
from pathlib import Path
from typing import Any

import torch
import torch._inductor.cudagraph_utils

from attnbench.attention.compat import compile_id, graphs_compiled
from attnbench.results.record import CodeEvent, Compile
from attnbench.source_lines import is_plumbing

_BREAK = re.compile(r"in user code at (.+?):(\d+)\s+(?:Graph Break )?Reason: (.*)", re.DOTALL)
_RECOMPILE = re.compile(r"Recompiling function \S+ in (.+?):(\d+).*?\n\s+- (?:\S+: )?([^\n]*)", re.DOTALL)
_LIMIT = re.compile(r"hit config\.\w+ \((\d+)\)\s+function: .*\((.+):(\d+)\)\s+last reason: (?:\S+: )?([^\n#]*)")
_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_NOT_THE_MODELS = re.compile(r"(^|/)(_dynamo|attnbench/attention)/")
_GENERAL = (
    "Encountered graph break when attempting to|torch.compile cannot properly resume|Failed to handle graph break"
)


class CompileTimer(logging.Handler):
    """Times all compiling in this process, including what a library compiles by itself inside an eager model."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.limit: CodeEvent | None = None  # the first function that met Dynamo's recompile limit
        logging.getLogger("torch._dynamo.convert_frame").addHandler(self)
        self.seconds = 0.0
        self.events = 0  # tracing, code generation, autotuning, recording a CUDA graph
        self.cuda_graphs = 0  # those of the events that recorded one
        self._started = 0.0
        torch._dynamo.callback_handler.register_start_callback(self._start)
        torch._dynamo.callback_handler.register_end_callback(self._end)

    def emit(self, record: logging.LogRecord) -> None:
        if not self.limit and (found := _LIMIT.search(record.getMessage())):
            self.limit = CodeEvent(where=_where(found[2], found[3]), reason=found[4].strip()[:200], count=int(found[1]))

    def _start(self, event: Any) -> None:
        self.events += 1
        self.cuda_graphs += event.callback_trigger.name == "CUDAGRAPH_RECORDING"
        self._started = time.perf_counter()

    def _end(self, event: Any) -> None:
        self.seconds += time.perf_counter() - self._started


class CompileLog(logging.Handler):
    """A context manager. It counts each line that breaks a graph once, however many layers reach it."""

    def __init__(self, *, after_a_switch: bool = False) -> None:
        """With `after_a_switch`, each function's first recompile is for the new backend, and is not counted."""
        super().__init__(logging.DEBUG)
        self._switched: set[str] | None = set() if after_a_switch else None
        self.timer = CompileTimer()
        self.breaks: dict[str, CodeEvent] = {}
        self.recompiles: list[tuple[str, CodeEvent]] = []  # each with its graph's id
        self.cuda_graphs_skipped: str | None = None
        self._graphs_before = graphs_compiled()

    def __enter__(self) -> "CompileLog":
        state = torch._logging._internal.log_state
        self._newly_enabled = [name for name in ("graph_breaks", "recompiles") if not state.is_artifact_enabled(name)]
        self._levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
        for name in self._newly_enabled:
            state.enable_artifact(name)
        for logger in self._levels:
            logger.addHandler(self)
            if logger.name.endswith(("graph_breaks", "recompiles")):
                logger.setLevel(logging.DEBUG)
        return self

    def __exit__(self, *error: object) -> None:
        torch._logging._internal.log_state.artifact_names.difference_update(self._newly_enabled)
        for logger, level in self._levels.items():
            logger.removeHandler(self)
            logger.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if record.name.endswith("graph_breaks") and (found := _BREAK.search(text)):
            where = _where(found[1], found[2])
            self.breaks.setdefault(where, CodeEvent(where=_users_line(text) or where, reason=_cause(found[3])))
        elif found := _RECOMPILE.search(text):
            function = _where(found[1], found[2])
            if self._switched is not None and function not in self._switched:
                self._switched.add(function)
                return
            guard, _, comment = found[3].partition("  # ")
            line = re.search(r"# (\S+\.py):(\d+)", "# " + comment)
            # A line of Dynamo's or of our attention is nothing that a user can change.
            where = _where(line[1], line[2]) if line and not _NOT_THE_MODELS.search(line[1]) else function
            self.recompiles.append((compile_id(), CodeEvent(where=where, reason=guard.strip()[:200])))
        elif "skipping cudagraph" in text:
            self.cuda_graphs_skipped = text.partition("due to ")[2].partition("\n")[0][:200] or text[:200]

    def summary(self, earlier: Compile | None = None, only: Container[str] | None = None) -> Compile:
        """`earlier` is what the same code compiled before this log began. `only` has the graphs that count."""
        captured = earlier is not None or graphs_compiled() != self._graphs_before
        nothing = None if captured else "no graph was captured, so everything runs in eager mode"
        gave_up = "it recompiled up to the limit, and runs the rest in eager mode" if self.timer.limit else None
        own = [event for graph, event in self.recompiles if only is None or graph in only]
        before = earlier or Compile(seconds=0, graph_breaks=0, recompiles=0, fullgraph=True)
        recompiles = before.failed_guards + own
        breaks = before.breaks + [event for event in self.breaks.values() if event not in before.breaks]
        return Compile(
            seconds=before.seconds + self.timer.seconds,
            graph_breaks=len(breaks),
            recompiles=len(recompiles),
            fullgraph=not breaks and captured and before.fullgraph,
            breaks=breaks,
            failed_guards=recompiles,
            back_to_eager=gave_up or nothing or before.back_to_eager,
            cuda_graphs_skipped=before.cuda_graphs_skipped or self.cuda_graphs_skipped,
        )


_LOGGERS = (
    "torch._dynamo.symbolic_convert.__graph_breaks",
    "torch._dynamo.convert_frame.__graph_breaks",
    "torch._dynamo.guards.__recompiles",
    "torch._inductor.cudagraph_utils.__cudagraphs",
)


def _where(file: str, line: str) -> str:
    return f"{Path(file).name}:{line}"


def _users_line(text: str) -> str | None:
    """Name the user's line that led to a graph break, which may itself lie in torch or in one of our stand-ins."""
    frames = [frame for frame in _FRAME.findall(text.rpartition("User code traceback")[2]) if not is_plumbing(frame[0])]
    return _where(*frames[-1]) if frames else None


def _cause(reason: str) -> str:
    lines = [line.strip() for line in reason.splitlines() if line.strip() and not re.match(_GENERAL, line.strip())]
    disabled = re.search(r"`torch.compiler.disable` \(reason: (.+?)\)\n", reason)
    return disabled[1] if disabled and disabled[1] != "None" else lines[0][:200] if lines else "no reason is logged"
