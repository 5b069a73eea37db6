"""Remembers what a script believes it has put into buckets or deleted from them, for all of its processes.

Scripts check that a checkpoint has arrived, rename it, and list a folder to remove older ones. The clients of S3 and
GCS answer such calls from here, and ask the real bucket only about objects that the script has not touched.
"""

import hashlib
import io
import shutil
import uuid
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO


@dataclass(frozen=True)
class Held:
    """An object that the script wrote, or, if it has no file, deleted."""

    bucket: str
    key: str
    file: Path

    @property
    def exists(self) -> bool:
        return self.file.exists()

    @property
    def size(self) -> int:
        return self.file.stat().st_size

    @property
    def modified(self) -> datetime:
        return datetime.fromtimestamp(self.file.stat().st_mtime, UTC)

    @property
    def version(self) -> int:
        return self.file.stat().st_mtime_ns

    def span(self, wanted: str | None) -> range:
        """Return the bytes that an HTTP range such as "bytes=0-9", "bytes=10-" or "bytes=-5" asks for."""
        first, last = (wanted or "bytes=0-").removeprefix("bytes=").split("-")
        whole = range(self.size)
        return whole[int(first) : int(last) + 1 if last else None] if first else whole[-int(last) :]

    def read(self, span: range) -> bytes:
        with self.file.open("rb") as file:
            file.seek(span.start)
            return file.read(len(span))


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find(self, bucket: str, key: str) -> Held | None:
        """Return the object if the script has written or deleted it."""
        held = self._place(bucket, key)
        return held if held.file.with_suffix(".key").exists() else None

    def put(self, bucket: str, key: str, pieces: Iterable[bytes | IO[bytes] | Path]) -> Held:
        held = self._place(bucket, key)
        self._write(held.file, pieces)
        self._write(held.file.with_suffix(".key"), [key.encode()])
        return held

    def delete(self, bucket: str, key: str) -> None:
        held = self._place(bucket, key)
        self._write(held.file.with_suffix(".key"), [key.encode()])
        held.file.unlink(missing_ok=True)

    def listing(self, bucket: str, prefix: str, delimiter: str) -> tuple[list[Held], set[str]]:
        """Return the written objects under `prefix`, and the folders that `delimiter` gathers the deeper ones in."""
        objects, folders = [], set()
        for key in sorted(file.read_bytes().decode() for file in (self.folder / _hashed(bucket)).glob("*.key")):
            held = self._place(bucket, key)
            if key.startswith(prefix) and held.exists:
                end = key.find(delimiter, len(prefix)) if delimiter else -1
                if end < 0:
                    objects.append(held)
                else:
                    folders.add(key[: end + len(delimiter)])
        return objects, folders

    def add_part(self, upload: str, number: int, piece: bytes | IO[bytes]) -> None:
        self._write(self.folder / "parts" / _hashed(upload) / str(number), [piece])

    def parts(self, upload: str) -> list[Path]:
        return sorted((self.folder / "parts" / _hashed(upload)).glob("*"), key=lambda part: int(part.name))

    def join_parts(self, upload: str, bucket: str, key: str) -> Held:
        parts = self.parts(upload)
        held = self.put(bucket, key, parts)
        for part in parts:
            part.unlink()
        return held

    def _place(self, bucket: str, key: str) -> Held:
        # A key can be longer than a file's name, and can be both an object and the start of another.
        return Held(bucket, key, self.folder / _hashed(bucket) / _hashed(key))

    def _write(self, target: Path, pieces: Iterable[bytes | IO[bytes] | Path]) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished = self.folder / uuid.uuid4().hex
        with unfinished.open("wb") as file:
            for piece in pieces:
                if isinstance(piece, Path):
                    with piece.open("rb") as source:
                        shutil.copyfileobj(source, file)
                else:
                    shutil.copyfileobj(io.BytesIO(piece) if isinstance(piece, bytes) else piece, file)
        unfinished.replace(target)


def _hashed(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()
