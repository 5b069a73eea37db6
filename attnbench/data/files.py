"""Finds the files of a corpus, and opens them through their compression."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from attnbench.config.data import TOKEN_FORMATS, DataSettings, Format, format_by_suffix
from attnbench.errors import InputError

_BINARY = (*TOKEN_FORMATS, "parquet", "arrow")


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
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.rglob("*") if file.is_file())
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts)]


def corpus_files(settings: DataSettings) -> tuple[dict[Path, Format | None], list[Path]]:
    """Each file to read with its format, if that is known; and the files that only lie beside binary shards."""
    assert settings.path
    files = {file: format_by_suffix(file) for file in visible_files(Path(settings.path))}
    if settings.format:
        chosen = [file for file, form in files.items() if form == settings.format and form in _BINARY] or list(files)
        return dict.fromkeys(chosen, settings.format), [file for file in files if file not in chosen]
    shards: dict[Path, Format | None] = {file: form for file, form in files.items() if form in _BINARY}
    if len({form in TOKEN_FORMATS for form in shards.values()}) > 1:
        raise InputError(f"{settings.path} holds both tokens and tables. Say which to read", key="data.format")
    return shards or files, [file for file in files if shards and file not in shards]


def is_compressed(file: Path) -> bool:
    return file.suffix.lower() in _OPENERS


@contextmanager
def opened(file: Path) -> Iterator[io.BufferedReader]:
    """Open a corpus file, so that any error in reading it names the file."""
    try:
        with _OPENERS.get(file.suffix.lower(), io.FileIO)(file) as stream:
            yield io.BufferedReader(stream, 1 << 16)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from error
