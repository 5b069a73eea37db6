"""The keys under `data`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, JsonValue, Tag, model_validator

from attnbench.settings import (
    Bytes,
    Count,
    Listed,
    Lowered,
    Positive,
    Role,
    SettingError,
    Settings,
    Whole,
    did_you_mean,
    split_function,
)

DEFAULT_SEQ_LEN = 1024
_BUILT_IN = ("synthetic", "text", "clips")


Format = Literal["text", "json", "csv", "tsv", "raw_tsv", "parquet", "arrow", "tokens", "npy"]
TOKEN_FORMATS = ("tokens", "npy")
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4")
_SUFFIXES: dict[Format, tuple[str, ...]] = {
    "json": (".json", ".jsonl", ".ndjson", ".jsonlines", ".jl", ".ldjson"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "parquet": (".parquet", ".parq", ".pq"),
    "arrow": (".arrow", ".feather", ".ipc", ".arrows"),
    "tokens": (".bin",),
    "npy": (".npy",),
}


def format_by_suffix(file: Path) -> Format | None:
    """Give the format that a file's suffix names, ignoring a compression's suffix such as .gz."""
    suffix = (file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file).suffix.lower()
    return next((name for name, suffixes in _SUFFIXES.items() if suffix in suffixes), None)


class Distribution(Settings):
    distribution: Annotated[Literal["uniform", "lognormal"], Lowered] = "uniform"
    """How document lengths spread."""
    min: Whole = 1
    """The shortest length."""
    max: Count | None = None
    """The longest length. Default: `seq_len`."""
    median: Count | None = None
    """Of `lognormal`. Default: a quarter of `max`."""
    sigma: Positive | None = None
    """Of `lognormal`'s logarithm. Default: 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.distribution != "lognormal" and (self.median or self.sigma):
            raise SettingError("median" if self.median else "sigma", "only `distribution: lognormal` uses this")
        return self


DocumentLengths = Annotated[
    Annotated[tuple[Whole, ...], Listed, Tag("<list>")] | Annotated[Distribution, Tag("<distribution>")],
    Discriminator(lambda value: "<distribution>" if isinstance(value, dict | Distribution) else "<list>"),
]


BatchSize = Annotated[
    Annotated[Count, Tag("<count>")] | Annotated[Literal["max"], Lowered, Tag("<max>")],
    Discriminator(lambda value: "<max>" if str(value).strip().lower() == "max" else "<count>"),
]


def _data_name(name: str) -> str:
    if split_function(name):
        return name
    if (lowered := name.strip().lower()) not in _BUILT_IN:
        raise ValueError(f'unknown data "{name}". {did_you_mean(name, _BUILT_IN)} Your own is FILE.py:FUNCTION')
    return lowered


class DataSettings(Settings):
    name: Annotated[str, AfterValidator(_data_name)] = "synthetic"
    """`synthetic` (generated, and can be learnt), `text`, `clips` (video files), or your own `FILE.py:FUNCTION`."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """That function's keyword arguments."""
    batch_size: Annotated[BatchSize, Role("rows")] = 8
    """Rows a device and micro-batch. `max` finds the most that fit, for each cell."""
    tokens_per_batch: Count | None = Field(default=None, exclude=True)
    """In place of `batch_size`, for length sweeps: the nearest whole number of rows."""
    seq_len: Count | None = None
    """Tokens a row. Default: 1024."""
    batching: Annotated[Literal["fixed", "padded", "packed"], Lowered] = "fixed"
    """`fixed` rows have no document mask; a `padded` row is one document; a `packed` row holds several."""
    lengths: DocumentLengths | None = None
    """Document lengths: a list, used in turn, or a distribution. Default: the text's own, or else uniform."""
    path: str | None = None
    """A [corpus](corpora.md): a file or a folder. Default: Python's standard library.
    For `clips`, a folder with one sub-folder for each class."""
    format: Annotated[Format | None, Lowered] = None
    """What the files hold. Default: what their suffixes say. `raw_tsv` has no quoting."""
    token_bits: Literal[16, 32, 64] | None = None
    """The width of a token in a flat file without a header. Default: 16."""
    read_limit: Bytes = 16 << 20
    """`run` reads about this much of a corpus, from its start. `fit` trains on all of it."""
    tokenizer: str = "bytes"
    """`bytes`, or a transformers tokenizer's name or folder."""
    text_field: str = "text"
    """The key or the column that holds a record's text."""

    @property
    def rows(self) -> int:
        assert self.batch_size != "max", "a job is given the size that was found"
        return self.batch_size

    @property
    def own(self) -> bool:
        return self.name not in _BUILT_IN

    @model_validator(mode="after")
    def _check(self) -> Self:
        seq_len = self.seq_len or DEFAULT_SEQ_LEN
        if self.tokens_per_batch:
            if "batch_size" in self.model_fields_set:
                raise SettingError("tokens_per_batch", "give this or batch_size, not both")
            if self.tokens_per_batch < seq_len:
                raise SettingError("tokens_per_batch", f"less than one row of {seq_len} tokens")
        if isinstance(self.lengths, Distribution):
            if not self.lengths.min <= (self.lengths.max or seq_len) <= seq_len:
                raise SettingError("lengths", f"min ≤ max ≤ seq_len ({seq_len}) does not hold")
        elif self.lengths is not None and not 1 <= max(self.lengths, default=0) <= seq_len:
            raise SettingError("lengths", f"the longest document must have 1 to seq_len ({seq_len}) tokens")
        if self.tokens_per_batch:
            rows = round(self.tokens_per_batch / seq_len)
            return self.model_copy(update={"batch_size": rows, "tokens_per_batch": None})
        return self


def class_folders(path: Path) -> list[Path]:
    return sorted(entry for entry in path.glob("[!.]*") if entry.is_dir())
