"""Files of tokens, which are mapped and not read."""

import hashlib
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from attnbench.atomic import replacing
from attnbench.config.data import Format
from attnbench.data.files import is_compressed, opened
from attnbench.errors import InputError

_LLM_C = {20240520: "<u2", 20240801: "<u4"}  # its header's first number, and the tokens' type
_LLM_C_HEADER = 1024
_SAMPLE = 1 << 16


@dataclass(frozen=True)
class Shard:
    file: Path
    dtype: str
    offset: int  # in bytes
    count: int


class Shards:
    """Several files as one list of tokens. Only a few are open at a time."""

    def __init__(self, shards: list[Shard]) -> None:
        self.shards = [shard for shard in shards if shard.count]
        self._starts = [0, *accumulate(shard.count for shard in self.shards)]
        self._mapped = lru_cache(maxsize=128)(_map)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, span: slice) -> NDArray[Any]:
        parts = [self._mapped(shard)[start:stop] for shard, start, stop in self._within(span.start, span.stop)]
        return parts[0] if len(parts) == 1 else np.concatenate([np.zeros(0, np.int64), *parts])

    def part(self, start: int, stop: int) -> "Shards":
        return Shards(
            [
                replace(shard, offset=shard.offset + first * np.dtype(shard.dtype).itemsize, count=last - first)
                for shard, first, last in self._within(start, stop)
            ]
        )

    def _within(self, start: int, stop: int) -> list[tuple[Shard, int, int]]:
        found = []
        for number in range(bisect_right(self._starts, start) - 1, len(self.shards)):
            if (at := self._starts[number]) >= stop:
                break
            found.append((self.shards[number], max(0, start - at), min(stop - at, self.shards[number].count)))
        return found


def _map(shard: Shard) -> NDArray[Any]:
    # As a plain array, since slicing a memmap is slow.
    return np.asarray(np.memmap(shard.file, shard.dtype, "r", shard.offset, (shard.count,)))


def shard_in(file: Path, form: Format | None, bits: int | None, cache: Path, limit: int | None) -> Shard:
    """A compressed file is unpacked into `cache`, up to `limit` bytes."""
    plain = _unpacked(file, cache, limit) if is_compressed(file) else file
    size = plain.stat().st_size
    with opened(plain) as stream:
        head = stream.peek(_SAMPLE)
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            dtype, count = _npy_header(stream, file)
            offset = stream.tell()
        elif form == "npy" and not bits:
            raise InputError(
                f"{file} has no NumPy header, as when np.memmap wrote it. If it is a flat list of tokens, set "
                "data.format=tokens, and data.token_bits unless they have 16"
            )
        elif size >= _LLM_C_HEADER and (header := np.frombuffer(head, "<i4", 3))[0] in _LLM_C:
            dtype, offset, count = _LLM_C[header[0]], _LLM_C_HEADER, int(header[2])
        else:
            dtype, offset = {16: "<u2", 32: "<u4", 64: "<i8"}[bits or 16], 0
            count = _count_of_a_flat_file(head, size, bits, file)
    width = np.dtype(dtype).itemsize
    if bits and bits != 8 * width:
        raise InputError(f"{file}'s header says that its tokens have {8 * width} bits", key="data.token_bits")
    held = (size - offset) // width
    if held < count and not (plain != file and size == limit):
        raise InputError(f"{file} is cut off: its header gives {count:,} tokens, and it holds {held:,}")
    return Shard(plain, dtype, offset, min(count, held))


def _count_of_a_flat_file(head: bytes, size: int, bits: int | None, file: Path) -> int:
    if not size or size % ((bits or 16) // 8):
        raise InputError(f"{file} has {size} bytes, so it is no list of uint{bits or 16} tokens")
    # No vocabulary reaches 2²⁰, so the upper half of a wider token is nearly zero.
    halves = np.frombuffer(head, "<u2", len(head) // 8 * 4).reshape(-1, 4)
    if not bits and len(halves) >= 16 and halves[:, 1::2].max() < 16 and np.median(halves[:, 0]) >= 16:
        wider = 32 if halves[:, 2].any() else 64
        raise InputError(
            f"every other uint16 of {file} is nearly zero, so its tokens seem to have {wider} bits. Give their width",
            key="data.token_bits",
        )
    return size // ((bits or 16) // 8)


def _npy_header(stream: Any, file: Path) -> tuple[str, int]:
    try:
        major, _ = np.lib.format.read_magic(stream)
        read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read(stream)
    except ValueError as error:
        raise InputError(f"cannot read {file}: {error}") from error
    if dtype.kind not in "iu" or (by_columns and len(shape) > 1):
        raise InputError(f"{file} holds {dtype}{' in column order' if by_columns else ''}, and not rows of integers")
    return dtype.str, int(np.prod(shape))


def _unpacked(file: Path, cache: Path, limit: int | None) -> Path:
    plain = cache / f"{hashlib.sha256(repr((file, limit)).encode()).hexdigest()[:12]}.unpacked"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(plain.with_suffix(".lock")):
        if not plain.exists():
            with opened(file) as stream, replacing(plain) as copy:
                while piece := stream.read(min(1 << 20, limit - copy.tell()) if limit else 1 << 20):
                    copy.write(piece)
    return plain
