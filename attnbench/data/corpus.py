"""Token streams: generated, read from text, or mapped from a token file."""

import hashlib
import json
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from attnbench.config.data import DataSettings
from attnbench.data.batch import Split
from attnbench.errors import InputError
from attnbench.text import decode

_SYNTHETIC_TOKENS = 1 << 20
_SYNTHETIC_RUN = 16
_HELD_OUT = 20
_JSONL = (".jsonl", ".ndjson")


@dataclass(frozen=True)
class Corpus:
    tokens: NDArray[Any]
    bounds: NDArray[np.int64] | None  # where each document starts, and the last one ends

    def part(self, split: Split | None, width: int) -> "Corpus":
        """The end is held out for validation: a twentieth, and at least a row."""
        if split is None:
            return self
        cut = len(self.tokens) - max(len(self.tokens) // _HELD_OUT, width + 1)
        if cut <= width:
            raise InputError(f"the data has {len(self.tokens)} tokens, too few to hold out a row of {width}")
        start, stop = (0, cut) if split == "train" else (cut, len(self.tokens))
        bounds = None if self.bounds is None else np.unique(self.bounds.clip(start, stop)) - start
        return Corpus(self.tokens[start:stop], bounds)


def synthetic_corpus(vocab: int, seq_len: int) -> Corpus:
    """Runs of consecutive ids, so that a token follows from its neighbours and the loss can fall."""
    runs = max(_SYNTHETIC_TOKENS, 4 * seq_len) // _SYNTHETIC_RUN
    starts = np.random.default_rng(0).integers(vocab, size=(runs, 1))
    return Corpus(((starts + np.arange(_SYNTHETIC_RUN)) % vocab).ravel(), None)


def text_corpus(settings: DataSettings, cache: Path) -> Corpus:
    """Text is tokenized once, into `cache`, and mapped from there."""
    if settings.path and settings.path.endswith(".bin"):
        size = Path(settings.path).stat().st_size
        if size == 0 or size % 2:
            raise InputError(f"{settings.path} has {size} bytes, so it is no list of uint16 tokens")
        return Corpus(np.memmap(settings.path, dtype="<u2", mode="r"), None)
    stem = hashlib.sha256(repr((settings.path, settings.tokenizer, settings.text_field)).encode()).hexdigest()[:12]
    tokens_file, bounds_file = cache / f"{stem}.tokens", cache / f"{stem}.npy"
    dtype = np.uint8 if settings.tokenizer == "bytes" else np.uint32
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{stem}.lock"):
        if not bounds_file.exists():
            encode, bounds = _encoder(settings.tokenizer), [0]
            with tokens_file.open("wb") as file:
                for document in filter(str.strip, _documents(settings)):
                    tokens = encode(document).astype(dtype)
                    file.write(tokens.tobytes())
                    bounds.append(bounds[-1] + len(tokens))
            if not bounds[-1]:
                raise InputError(f"{settings.path} holds no text")
            np.save(partial := cache / f"{stem}.partial.npy", np.array(bounds))
            partial.replace(bounds_file)
    return Corpus(np.memmap(tokens_file, dtype=dtype, mode="r"), np.load(bounds_file))


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise InputError(f'cannot load the tokenizer "{name}": {str(error).splitlines()[0]}') from error


def _encoder(name: str) -> Callable[[str], NDArray[Any]]:
    if name == "bytes":
        return lambda text: np.frombuffer(text.encode(errors="surrogatepass"), np.uint8)
    tokenizer = load_tokenizer(name)
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return lambda text: np.array(tokenizer.encode(text, add_special_tokens=False, verbose=False) + end)


def visible_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.rglob("*") if file.is_file())
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts)]


def _documents(settings: DataSettings) -> Iterator[str]:
    if settings.path is None:
        yield from _standard_library()
        return
    for file in visible_files(Path(settings.path)):
        try:
            text = decode(file.read_bytes(), str(file))
        except OSError as error:
            raise InputError(f"cannot read {file}: {error.strerror}") from error
        yield from _records(text, file, settings.text_field) if file.suffix.lower() in _JSONL else [text]


def _records(text: str, file: Path, field: str) -> Iterator[str]:
    # Not splitlines: it also splits at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{file}, line {number}: not one JSON value a line: {error.msg}") from error
        if not isinstance(record, dict) or not isinstance(record.get(field), str):
            keys = f" It has: {', '.join(record)}." if isinstance(record, dict) else ""
            raise InputError(f'{file}, line {number}: no text under "{field}".{keys} `data.text_field` names the key')
        yield record[field]


def _standard_library() -> Iterator[str]:
    """Its top-level definitions: real text of very unequal lengths, on every machine."""
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        yield from file.read_text(encoding="utf-8", errors="replace").split("\n\n\n")
