"""Lists a folder's files, and opens them through their compression."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from attnbench.errors import InputError

_LARGEST_POINTER = 1024  # bytes
_POINTERS = {
    b"version https://git-lfs.github.com/spec/": ("Git LFS", "git lfs pull"),
    b"/annex/objects/": ("git-annex", "git annex get"),
}


def _through_arrow(codec: str, file: Path) -> Any:
    import pyarrow  # only here, since it starts a thread, and workers are forked

    return pyarrow.input_stream(file.open("rb"), codec)


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(_through_arrow, "zstd"),
    ".zstd": partial(_through_arrow, "zstd"),
    ".lz4": partial(_through_arrow, "lz4"),
}


def visible_files(path: Path) -> list[Path]:
    """Links to folders are followed. A broken link is listed too, so that it is not passed over in silence."""
    if not path.is_dir():
        return [path]
    files, folders, seen = [], [path], set()
    while folders:
        folder = folders.pop(0)
        if folder.resolve() in seen:
            continue
        seen.add(folder.resolve())
        try:
            entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
        except OSError as error:
            raise InputError(f"cannot read {folder}: {error.strerror}") from error
        folders += [entry for entry in entries if entry.is_dir()]
        files += [entry for entry in entries if entry.is_file() or not entry.exists()]
    return sorted(files)


def require_content(file: Path) -> None:
    """Refuse a file that only stands for data that was never downloaded."""
    if file.is_symlink() and not file.exists():
        raise InputError(f"{file} links to {file.readlink()}, which is missing. Fetch that, or remove the link")
    if file.suffix == ".dvc":
        raise InputError(f"{file} is a DVC pointer, and not the data. Run `dvc pull`")
    if not file.is_file() or file.stat().st_size > _LARGEST_POINTER:
        return
    with _naming_errors(file):
        content = file.read_bytes().removeprefix(codecs.BOM_UTF8)
    for start, (tool, command) in _POINTERS.items():
        if content.startswith(start):
            raise InputError(f"{file} is a {tool} pointer, and not the data. Run `{command}`")


def is_compressed(file: Path) -> bool:
    return file.suffix.lower() in _OPENERS


@contextmanager
def opened(file: Path) -> Iterator[io.BufferedReader]:
    """Open a corpus file, so that any error in reading it names the file."""
    with _naming_errors(file), _OPENERS.get(file.suffix.lower(), io.FileIO)(file) as stream:
        yield io.BufferedReader(stream, 1 << 16)


@contextmanager
def _naming_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from error
