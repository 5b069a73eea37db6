"""Compiled code that outlasts a run. It holds no step time and no pass of the check.

An entry is one zip file of a cell's own cache folder. It is replaced whole, so two runs can share the cache, and its
checksums show any damage.
"""

import hashlib
import json
import os
import shutil
import sys
import tempfile
import zipfile
import zlib
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from attnbench.config.secrets import stored_form
from attnbench.results.record import Cell, Environment

MAX_BYTES = 4 << 30
CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"  # it says where the code goes, and not what code it is
_COMPILERS_VARIABLES = ("TORCH", "PYTORCH", "TRITON", "CUDNN", "CUBLAS", "ATEN", "CC", "CXX")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "attnbench"


def entries() -> dict[Path, int]:
    """Each file with its size, the most recently used first."""
    found = {}
    for file in cache_folder().glob("*.zip"):
        with suppress(FileNotFoundError):  # another run has just removed it
            found[file] = file.stat()
    return {file: found[file].st_size for file in sorted(found, key=lambda file: -found[file].st_mtime_ns)}


@cache
def _installed() -> list[str]:
    """The same in each process of an environment, though a package is on its path twice, or setuptools adds its own."""
    path = [folder for folder in sys.path if Path(folder).name != "_vendor"]
    return sorted({f"{package.name} {package.version}" for package in metadata.distributions(path=path)})


def entry_of(cell: Cell, environment: Environment) -> Path:
    """The compiler's own key leaves out things that cells differ in, so this one covers all that is known of a cell."""
    key = [
        stored_form(cell.sized_config),
        environment.model_dump(mode="json", exclude={"git_commit": True, "device": {"uuid", "index", "power_limit_w"}}),
        _installed(),
        {name: x for name, x in os.environ.items() if name.startswith(_COMPILERS_VARIABLES) and name != CACHE_VARIABLE},
    ]
    return cache_folder() / f"{hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]}.zip"


def restore(entry: Path, folder: Path, seen_as: Path | None = None) -> float | None:
    """Unpack an entry, and return its cold compile seconds. None if there is no entry that can be used.

    `seen_as` is the folder's path for the processes that use it, if that is another.
    """
    try:
        with zipfile.ZipFile(entry) as archive:
            about = json.loads(archive.comment)
            seconds, origin = float(about["seconds"]), json.dumps(about["folder"])[:-1]
            archive.extractall(folder)
        for listing in folder.rglob("__grp__*.json"):  # Triton lists a kernel's files by their whole paths
            listing.write_text(listing.read_text().replace(origin, json.dumps(str(seen_as or folder))[:-1]))
        os.utime(entry)
    except (OSError, EOFError, ValueError, KeyError, RuntimeError, zipfile.BadZipFile, zlib.error):
        shutil.rmtree(folder, ignore_errors=True)
        return None
    return seconds


def store(entry: Path, folder: Path, seconds: float, seen_as: Path | None = None) -> None:
    """Raises OSError where the cache cannot be written."""
    files = [file for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock"]
    if not files:
        return
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # What a kill leaves of this file counts as an entry, and is removed in its turn.
    descriptor, partial = tempfile.mkstemp(".partial.zip", dir=entry.parent)
    with os.fdopen(descriptor, "wb") as stream, zipfile.ZipFile(stream, "w") as archive:
        archive.comment = json.dumps({"seconds": seconds, "folder": str(seen_as or folder)}).encode()
        for file in files:
            archive.write(file, file.relative_to(folder))
    Path(partial).replace(entry)
    total = 0
    for file, size in entries().items():
        if (total := total + size) > MAX_BYTES:
            file.unlink(missing_ok=True)


def not_kept(entry: Path, error: OSError) -> str:
    return f"Compiled code is not kept, since {entry.parent} cannot be written: {error.strerror}."
