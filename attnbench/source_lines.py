"""Where in the user's code something happened."""

import sysconfig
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
    "/attention/backend.py",
    "/attention/intercept/",
    "/workloads/script.py",
    "/workloads/unswapped.py",
    "/workloads/flop_count.py",
    "<",
)


def calling_line(stack: traceback.StackSummary | None = None) -> str:
    """The innermost line of the stack that is not Python's, torch's, Lightning's or the measuring code's."""
    for frame in reversed(stack := stack or traceback.extract_stack()):
        if not any(part in frame.filename for part in _PLUMBING) and not _is_pythons(frame.filename):
            return f"{Path(frame.filename).name}:{frame.lineno}"
    return f"{Path(stack[-1].filename).name}:{stack[-1].lineno}"


def _is_pythons(file: str) -> bool:
    return file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
