"""Sends what pyarrow's own S3 and GCS file systems would write into the scratch folder, and skips other changes.

Those file systems are native code, so they are caught where Python calls them or hands them to a native writer. Reads
stay native, and so do not see what was held back.
"""

import ctypes
import gc
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from attnbench.script.offline.wrapping import GCS, S3, Tell, wrap

_OPENING = ("open_output_stream", "open_append_stream")
_CHANGING = ("create_dir", "delete_dir", "delete_dir_contents", "delete_file", "move", "copy_file")


def change_file_systems(fs: Any, scratch: Path, tell: Tell) -> None:
    def opening(original: Callable[..., Any], system: Any, /, path: str, *more: Any, **named: Any) -> Any:
        target, path = _target(system, path, scratch, tell)
        return original(target, path, *more, **named)

    def changing(original: Callable[..., None], /, *arguments: Any, system_at: int = 0, **named: Any) -> None:
        if service := _service(arguments[system_at]):
            tell(service)
        else:
            original(*arguments, **named)

    for name in _OPENING + _CHANGING:
        _wrap_native(fs.FileSystem, name, opening if name in _OPENING else changing)
    for name in ("_copy_files", "_copy_files_selector"):  # the source's system and path come before the target's
        wrap(fs, name, partial(changing, system_at=2))


def change_datasets(dataset: Any, scratch: Path, tell: Tell) -> None:
    def write(original: Callable[..., None], data: Any, folder: str, template: str, system: Any, *more: Any) -> None:
        target, folder = _target(system, folder, scratch, tell)
        original(data, folder, template, target, *more)

    wrap(dataset, "_filesystemdataset_write", write)


def _service(system: Any) -> str | None:
    while system.type_name == "subtree":
        system = system.base_fs
    return {"s3": S3, "gcs": GCS}.get(system.type_name)


def _target(system: Any, path: str, scratch: Path, tell: Tell) -> tuple[Any, str]:
    """Return the file system and the path to write to, which for a bucket are a new place in the scratch folder."""
    service = _service(system)
    if service is None:
        return system, path
    tell(service)
    return import_module("pyarrow.fs").LocalFileSystem(), str(Path(mkdtemp(dir=scratch), "written"))


def _wrap_native(kind: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Wrap a method of a compiled class, which refuses `setattr`.

    A subclass would miss the file systems that pyarrow makes itself from a URI. So this writes into the dict behind the
    class's read-only view, and tells Python to forget the methods that it has looked up.
    """
    (methods,) = gc.get_referents(vars(kind))
    original = methods[name]
    methods[name] = lambda system, /, *arguments, **named: wrapper(original, system, *arguments, **named)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))
