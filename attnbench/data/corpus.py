"""Token streams: generated, tokenized from documents, or mapped from files of tokens."""

import hashlib
import sysconfig
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from attnbench import numbers
from attnbench.atomic import replacing
from attnbench.config.data import TOKEN_FORMATS, DataSettings
from attnbench.data.batch import Split
from attnbench.data.corpus_files import Files, corpus_files
from attnbench.data.documents import documents_in
from attnbench.data.token_files import Shards, shard_in
from attnbench.errors import InputError

_SYNTHETIC_TOKENS = 1 << 20
_SYNTHETIC_RUN = 16
_HELD_OUT = 20


@dataclass(frozen=True)
class Corpus:
    tokens: NDArray[Any] | Shards
    bounds: NDArray[np.int64] | None  # where each document starts, and the last one ends
    notes: tuple[str, ...] = ()  # what of the files is not in it

    def part(self, split: Split | None, width: int) -> "Corpus":
        """The end is held out for validation: a twentieth, and at least a row."""
        if split is None:
            return self
        cut = len(self.tokens) - max(len(self.tokens) // _HELD_OUT, width + 1)
        if cut <= width:
            raise InputError(f"the data has {len(self.tokens)} tokens, too few to hold out a row of {width}")
        start, stop = (0, cut) if split == "train" else (cut, len(self.tokens))
        bounds = None if self.bounds is None else np.unique(self.bounds.clip(start, stop)) - start
        tokens = self.tokens.part(start, stop) if isinstance(self.tokens, Shards) else self.tokens[start:stop]
        return Corpus(tokens, bounds, self.notes)


def synthetic_corpus(vocab: int, seq_len: int) -> Corpus:
    """Runs of consecutive ids, so that a token follows from its neighbours and the loss can fall."""
    runs = max(_SYNTHETIC_TOKENS, 4 * seq_len) // _SYNTHETIC_RUN
    starts = np.random.default_rng(0).integers(vocab, size=(runs, 1))
    return Corpus(((starts + np.arange(_SYNTHETIC_RUN)) % vocab).ravel(), None)


def text_corpus(settings: DataSettings, cache: Path, *, whole: bool) -> Corpus:
    """Unless the `whole` is needed, only about `read_limit` bytes are read. A mapped file costs nothing either way."""
    files, left_out = corpus_files(settings) if settings.path else ({}, [])
    limit = None if whole else settings.read_limit
    if any(form in TOKEN_FORMATS for form in files.values()):
        corpus, is_cut = _mapped(settings, files, cache, limit)
    else:
        corpus, is_cut = _tokenized(settings, files, cache, limit)
    name, notes = Path(settings.path or "the text").name, []
    if is_cut:
        notes.append(
            f"Only `fit` reads beyond the first {numbers.size(settings.read_limit)} of {name}: see data.read_limit."
        )
    if left_out:
        names = ", ".join(str(file.relative_to(settings.path or "")) for file in left_out[:5])
        more = f" and {len(left_out) - 5} more" if len(left_out) > 5 else ""
        notes.append(f"Of {name}, only the training data is read, and not {names}{more}.")
    return replace(corpus, notes=tuple(notes))


def _mapped(settings: DataSettings, files: Files, cache: Path, limit: int | None) -> tuple[Corpus, bool]:
    if settings.tokenizer != "bytes":
        raise InputError(f"{settings.path} is tokenized already", key="data.tokenizer")
    shards, unpacked = [], 0
    for file, form in files.items():
        if not (limit and unpacked >= limit):
            shards.append(shard := shard_in(file, form, settings.token_bits, cache, limit and limit // 8 * 8))
            unpacked += 0 if shard.file == file else shard.file.stat().st_size + 7
    return Corpus(Shards(shards), None), bool(limit and unpacked >= limit)


def _tokenized(settings: DataSettings, files: Files, cache: Path, limit: int | None) -> tuple[Corpus, bool]:
    """Text is tokenized once, into `cache`, and mapped from there."""
    if settings.token_bits:
        raise InputError(f"{settings.path} holds no flat file of tokens. Set data.format=tokens", key="data.token_bits")
    key = (settings.path, settings.format, settings.tokenizer, settings.text_field, limit)
    stem = hashlib.sha256(repr(key).encode()).hexdigest()[:12]
    tokens_file, index_file = cache / f"{stem}.tokens", cache / f"{stem}.npz"
    dtype = np.uint8 if settings.tokenizer == "bytes" else np.uint32
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{stem}.lock"):
        if not index_file.exists():
            encode, bounds, characters = _encoder(settings.tokenizer), array("q", [0]), 0
            with tokens_file.open("wb") as file:
                for document in filter(str.strip, _documents(settings, files, limit)):
                    tokens = encode(document).astype(dtype, copy=False)
                    file.write(tokens.data)
                    bounds.append(bounds[-1] + len(tokens))
                    if limit and (characters := characters + len(document)) >= limit:
                        break
            if not bounds[-1]:
                raise InputError(f"{settings.path} holds no text")
            with replacing(index_file) as stream:
                np.savez(stream, bounds=bounds, is_cut=bool(limit and characters >= limit))
    with np.load(index_file) as index:
        # As a plain array, since slicing a memmap is slow.
        return Corpus(np.asarray(np.memmap(tokens_file, dtype, "r")), index["bounds"]), bool(index["is_cut"])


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


def _documents(settings: DataSettings, files: Files, limit: int | None) -> Iterator[str]:
    if settings.path is None:
        # The standard library's top-level definitions: real text of very unequal lengths, on every machine.
        for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
            yield from file.read_text(encoding="utf-8", errors="replace").split("\n\n\n")
    for file, form in files.items():
        yield from documents_in(file, form, settings.text_field, limit)
