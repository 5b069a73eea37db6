"""Where in the user's code something happened."""

import traceback
from pathlib import Path

import torch

_PLUMBING = (
    str(Path(torch.__file__).parent),
    *(
        str(Path(__file__).with_name(name))
        for name in ("source_lines.py", "profiling", "script", "timing", "verify", "workers")
    ),
    "/lightning/",
    "/warnings.py",
    "/attention/backend.py",
    "/attention/intercept/",
    "/workloads/script.py",
    "/workloads/unswapped.py",
    "/workloads/flop_count.py",
    "<",
)


def calling_line(stack: traceback.StackSummary | None = None) -> str:
    """The innermost line of the stack that is not torch's, Lightning's or the measuring code's."""
    for frame in reversed(stack := stack or traceback.extract_stack()):
        if not any(part in frame.filename for part in _PLUMBING):
            return f"{Path(frame.filename).name}:{frame.lineno}"
    return f"{Path(stack[-1].filename).name}:{stack[-1].lineno}"
