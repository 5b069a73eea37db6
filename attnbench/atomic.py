"""Replaces a file so that, whatever happens meanwhile, it holds either its old contents or all of the new."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


def partial_name(name: str) -> str:
    return f".{name}.partial"


@contextmanager
def replacing(file: Path) -> Iterator[BinaryIO]:
    partial = file.with_name(partial_name(file.name))
    try:
        with partial.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(file)
    except Exception:
        partial.unlink(missing_ok=True)
        raise
