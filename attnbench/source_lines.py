"""Where in the user's code something happened."""

import sys
import sysconfig
import traceback
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from types import FrameType

_MEASURING = (
    "source_lines.py",
    "changes",
    "processes",
    "profiling",
    "script",
    "timing",
    "verify",
    "attention/intercept",
)
_MEASURING_FILES = (
    "attention/backend.py",
    "workloads/unswapped.py",
    "workloads/flop_count.py",
    "workloads/hf/interface.py",
    "workloads/written_out.py",
    "workloads/written_out_edit.py",
)
_PLUMBING = (
    *(Path(spec.origin).parent for spec in map(find_spec, ("torch", "lightning")) if spec and spec.origin),
    *(Path(__file__).parent / name for name in (*_MEASURING, *_MEASURING_FILES)),
)


def frames() -> Iterator[FrameType]:
    """Walk this thread's stack outwards, from the caller."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def is_inside_compiled_code() -> bool:
    """Whether a function that torch.compile has wrapped is running, even if compiling is switched off."""
    return any(frame.f_code.co_name == "compile_wrapper" for frame in frames())


def calling_line(stack: traceback.StackSummary | None = None) -> str:
    """Name the stack's innermost line that is not plumbing, or else its innermost line."""
    stack = stack or traceback.extract_stack()
    frame = next((frame for frame in reversed(stack) if not is_plumbing(frame.filename)), stack[-1])
    return f"{Path(frame.filename).name}:{frame.lineno}"


def is_ours(file: str) -> bool:
    return Path(file).is_relative_to(Path(__file__).parent)


@cache
def is_the_users(file: str) -> bool:
    return not (_is_installed(file) or is_ours(file) or is_plumbing(file))


def _is_installed(file: str) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


@cache
def is_plumbing(file: str) -> bool:
    """Whether a file is generated, or is part of Python, torch, Lightning or the code that measures."""
    path = Path(file)
    is_pythons = path.is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(file)
    return file.startswith("<") or is_pythons or any(map(path.is_relative_to, _PLUMBING))
