"""What a protected command may really write, and what can end it."""

import getpass
import json
import re
import shlex
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Literal

Mechanism = Literal["view", "guard"]

SHARED_MEMORY = Path("/dev/shm")
_KERNELS_OWN = tuple(map(Path, ("/dev", "/proc", "/sys")))
_HUB = ("models--*", "datasets--*", "spaces--*", "kernels--*", ".locks")
_DATASETS = ("downloads", "*/*/[0-9]*.[0-9]*.[0-9]*")
_HASH = "[0-9A-Za-z]" * 32 + "*"


@dataclass(frozen=True)
class Cache:
    """A folder of downloads or compiled code. People point these at a large disk that holds their own files too."""

    folder: Path
    entries: tuple[str, ...] = ("*",)  # patterns for the names that its program gives to what it puts there

    def entry_of(self, path: Path) -> Path | None:
        depth = len(self.folder.parts)
        if path.parts[:depth] != self.folder.parts:
            return None
        for parts in (pattern.split("/") for pattern in self.entries):
            names = path.parts[depth : depth + len(parts)]
            if len(names) == len(parts) and all(map(fnmatchcase, names, parts)):
                return self.folder.joinpath(*names)
        return None


@dataclass(frozen=True)
class Rules:
    mechanism: Mechanism
    ours: Path  # the folder through which attnbench's code in the command hands files over
    may_write: tuple[Path, ...] = ()
    caches: tuple[Cache, ...] = ()
    # What earlier starts have shown about the view:
    prepared: tuple[Path, ...] = ()  # these folders must be private before the command starts
    on_disk: bool = False  # the command writes more than memory should hold

    @property
    def ours_as_seen(self) -> Path:
        """Where the command finds our folder. In the view, a script that clears `runs/` then leaves it alone."""
        return SHARED_MEMORY / ".attnbench" if self.mechanism == "view" else self.ours

    def allowed_root(self, path: Path) -> Path | None:
        """Return the entry of `may_write` or of a cache that holds this path, and so is really written."""
        allowed = [root for root in self.may_write if is_within(path, root)]
        return min(allowed) if allowed else self.cache_entry(path)

    def cache_entry(self, path: Path) -> Path | None:
        if "__pycache__" in path.parts and not {"site-packages", "dist-packages"}.isdisjoint(path.parts):
            return Path(*path.parts[: path.parts.index("__pycache__") + 1])
        return next(filter(None, (cache.entry_of(path) for cache in self.caches)), None)


class StopError(Exception):
    """The command must end before its held call is carried out. The text is for the user."""


class StartAgainError(Exception):
    """The command must start again, under these rules. Its keeper passes this on to the main process."""

    def __init__(self, rules: Rules, note: str | None = None) -> None:
        self.rules, self.note = rules, note


def argument_to_allow(paths: Iterable[str | Path]) -> str:
    """Spell out `script.may_write` for a shell. A path is quoted where YAML would read a comma or a bracket in it."""
    values = (x if re.fullmatch(r"[\w./+-]+", x) else json.dumps(x, ensure_ascii=False) for x in map(str, paths))
    return shlex.quote(f"script.may_write={','.join(values)}")


def is_within(path: Path, folder: Path) -> bool:
    """This is `Path.is_relative_to` at a tenth of the cost. A script waits while its calls are looked at."""
    return path.parts[: len(folder.parts)] == folder.parts


def holds_no_files(path: Path) -> bool:
    """Whether it is one of the kernel's own, such as a device."""
    return any(is_within(path, folder) for folder in _KERNELS_OWN) and not is_within(path, SHARED_MEMORY)


def caches_for(environment: Mapping[str, str], directory: Path) -> tuple[Cache, ...]:
    """List the caches of a command that has these variables and starts in `directory`."""
    home = Path(environment.get("HOME") or Path.home())

    def place(default: Path, *names: str) -> Path:
        named = next(filter(None, map(environment.get, names)), None)
        return (directory / Path(named).expanduser() if named else default).resolve()

    usual, temporary = place(home / ".cache", "XDG_CACHE_HOME"), place(Path(tempfile.gettempdir()), "TMPDIR")
    hugging_face, user = place(usual / "huggingface", "HF_HOME"), getpass.getuser()
    cute = temporary / user / "flash_attention_cute_dsl_cache"
    caches = [
        Cache(place(hugging_face / "hub", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"), _HUB),
        Cache(place(hugging_face / "hub", "TRANSFORMERS_CACHE"), _HUB),
        Cache(place(hugging_face / "datasets", "HF_DATASETS_CACHE"), _DATASETS),
        Cache(place(usual / "torch", "TORCH_HOME") / "hub", ("checkpoints", "*_*_*")),
        Cache(place(usual / "torch", "PYTORCH_KERNEL_CACHE_PATH"), ("kernels",)),
        Cache(place(temporary / "data-gym-cache", "TIKTOKEN_CACHE_DIR"), (_HASH,)),
        Cache(place(usual / "matplotlib", "MPLCONFIGDIR"), ("fontlist-*.json",)),
        Cache(place(usual / "torch_extensions", "TORCH_EXTENSIONS_DIR"), ("py3*_c*/*",)),
        Cache(place(place(home, "TRITON_HOME") / ".triton/cache", "TRITON_CACHE_DIR"), (_HASH,)),
        Cache(place(home / ".nv/ComputeCache", "CUDA_CACHE_PATH"), ("index", "[0-9a-f]")),
        Cache(place(cute, "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"), (_HASH,)),
        Cache(temporary / user / "cutlass_python_cache"),
        Cache(temporary / f"torchinductor_{user}"),
    ]
    if environment.get("PYTHONPYCACHEPREFIX"):
        caches.append(Cache(place(directory, "PYTHONPYCACHEPREFIX")))
    # A project that lies in one is no cache.
    return tuple(cache for cache in dict.fromkeys(caches) if not cache.entry_of(directory))
