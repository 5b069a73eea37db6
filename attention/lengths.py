"""Where the documents of a batch lie. Kept on the host, and never read inside a compiled graph."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, Self

Batching = Literal["fixed", "padded", "packed"]

_LEAST_MAX_SEQLEN = 128  # one tile of a kernel, so a lower bound would gain nothing


@dataclass(frozen=True)
class Lengths:
    """Each row holds its documents from the left. Padding takes the rest, and no real token sees it."""

    rows: tuple[tuple[int, ...], ...]
    width: int
    batching: Batching
    key_width: int | None = None  # where the keys are another sequence than the queries
    key_lengths: tuple[int, ...] | None = None  # and are padded: how many of each row's are real
    bound: int | None = field(default=None, compare=False)  # a larger `max_seqlen`, for the sake of fewer graphs

    def __post_init__(self) -> None:
        if not self.rows or self.width < 1:
            raise ValueError("a batch needs at least one row, one token wide")
        for row in self.rows:
            if sum(row) > self.width or min(row, default=0) < 0:
                raise ValueError(f"documents of lengths {list(row)} do not fit a row of {self.width} tokens")
        if self.key_lengths is not None:
            if self.batching != "fixed" or len(self.key_lengths) != len(self.rows):
                raise ValueError("padded keys need whole rows of queries, and one length for each")
            if not 1 <= min(self.key_lengths) <= max(self.key_lengths) <= self.keys:
                raise ValueError(f"each row needs 1 to {self.keys} keys")

    @classmethod
    def fixed(cls, rows: int, width: int, key_width: int | None = None) -> Self:
        return cls(((width,),) * rows, width, "fixed", None if key_width == width else key_width)

    @classmethod
    def padded(cls, lengths: Iterable[int], width: int) -> Self:
        return cls(tuple((int(length),) for length in lengths), width, "padded")

    @classmethod
    def packed(cls, rows: Iterable[Iterable[int]], width: int) -> Self:
        return cls(tuple(tuple(map(int, row)) for row in rows), width, "packed")

    @classmethod
    def two_documents(cls, width: int) -> Self:
        """A packed row that stands for one whose documents are not known."""
        return cls.packed([[width // 3, width - width // 3]], width)

    @property
    def keys(self) -> int:
        return self.key_width or self.width

    @property
    def of_keys(self) -> "Lengths":
        """The keys as a batch of their own."""
        if self.key_lengths:
            return Lengths.padded(self.key_lengths, self.keys)
        return Lengths.fixed(len(self.rows), self.key_width) if self.key_width else self

    @property
    def slots(self) -> int:
        return len(self.rows) * self.width

    @property
    def tokens(self) -> int:
        """Real tokens, without padding."""
        return sum(map(sum, self.rows))

    @property
    def documents(self) -> list[int]:
        return [length for row in self.rows for length in row if length]

    @property
    def max_seqlen(self) -> int:
        """A bound on the documents' lengths. Varlen kernels launch work for this many tokens of every document."""
        longest = max(_LEAST_MAX_SEQLEN, *(max(row, default=0) for row in self.rows))
        return self.bound or min(self.width, 1 << (longest - 1).bit_length())

    def segments(self) -> Iterator[tuple[int, bool]]:
        """The length of each document and of each run of padding, row after row, and whether it is real."""
        for row in self.rows:
            yield from ((length, True) for length in row if length)
            if padding := self.width - sum(row):
                yield padding, False

    def take(self, rows: slice) -> Self:
        return replace(self, rows=self.rows[rows], key_lengths=self.key_lengths and self.key_lengths[rows])
