"""Decides which stretches of a corpus fill each row of a batch."""

from bisect import bisect_right
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

from attnbench.config.data import DataSettings, Distribution
from attnbench.data.corpus import Corpus
from attnbench.errors import InputError

Row = list[tuple[int, int]]  # the start and length of each document

_GOLDEN = (5**0.5 - 1) / 2
_ROWS_IN_A_CHUNK = 128


class Documents:
    """An endless stream of documents, the same for padded and packed batches.

    It steps through the lengths' quantiles by the golden ratio, so any stretch of it has nearly the true mix. With
    independent draws, a window of one second would be off by several percent in real tokens.
    """

    def __init__(self, corpus: Corpus, settings: DataSettings, width: int, seed: int) -> None:
        self.size, self.width, self.seed = len(corpus.tokens), width, seed
        self.offset = np.random.default_rng(seed).random()
        self.lengths = settings.lengths
        self.pieces: NDArray[np.int64] | None = None
        if self.lengths is None and corpus.bounds is not None:
            self.pieces = _pieces_by_length(corpus.bounds, width)
        elif self.size < width:
            raise InputError(f"the data has {self.size} tokens, fewer than one row of {width}")

    def take(self, first: int, count: int) -> Row:
        numbers = np.arange(first, first + count)
        quantiles = (self.offset + numbers * _GOLDEN) % 1
        if self.pieces is not None:
            chosen = self.pieces[(quantiles * len(self.pieces)).astype(int)]
            return [(start, length) for start, length in chosen.tolist()]
        if isinstance(self.lengths, tuple):
            lengths = np.array(self.lengths)[numbers % len(self.lengths)]
        else:
            lengths = _inverse_cdf(self.lengths or Distribution(), quantiles, self.width)
        starts = ((self.offset + numbers * 2**0.5) % 1 * (self.size - lengths + 1)).astype(int)
        return list(zip(starts.tolist(), lengths.tolist(), strict=True))


def _pieces_by_length(bounds: NDArray[np.int64], width: int) -> NDArray[np.int64]:
    """[pieces, 2]. A document that is longer than a row continues as another."""
    counts = -(-np.diff(bounds) // width)
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(bounds[:-1], counts) + within * width
    lengths = np.minimum(np.repeat(bounds[1:], counts) - starts, width)
    return np.asarray(np.stack([starts, lengths], axis=1)[lengths.argsort(kind="stable")], dtype=np.int64)


def _inverse_cdf(spread: Distribution, quantiles: NDArray[np.float64], width: int) -> NDArray[np.int64]:
    longest = spread.max or width
    if spread.distribution == "uniform":
        return spread.min + (quantiles * (longest - spread.min + 1)).astype(np.int64)
    normal = np.array([NormalDist().inv_cdf(q) for q in quantiles.clip(1e-9, 1 - 1e-9)])
    lengths = (spread.median or max(1, longest / 4)) * np.exp((spread.sigma or 1) * normal)
    return np.asarray(lengths.round().clip(spread.min, longest), dtype=np.int64)


def pack(documents: Row, width: int) -> list[Row]:
    """Put each document into the first row that has room."""
    rows: list[Row] = []
    room = np.full(len(documents), width)
    for document in documents:
        number = int((room[: len(rows) + 1] >= document[1]).argmax())
        if number == len(rows):
            rows.append([])
        rows[number].append(document)
        room[number] -= document[1]
    return rows


class PackedRows:
    """The documents, packed a chunk at a time."""

    def __init__(self, documents: Documents) -> None:
        self.documents = documents
        period = len(documents.lengths) if isinstance(documents.lengths, tuple) else 1024
        tokens = max(1, sum(length for _, length in documents.take(0, period)))
        self.chunk_size = max(1, round(_ROWS_IN_A_CHUNK * documents.width * period / tokens))
        if isinstance(documents.lengths, tuple):
            self.chunk_size += -self.chunk_size % period
        self.first_rows = [0]  # of each chunk
        self.chunk = lru_cache(maxsize=4)(self._chunk)

    def _chunk(self, number: int) -> list[Row]:
        rows = pack(self.documents.take(number * self.chunk_size, self.chunk_size), self.documents.width)
        # First fit leaves the short documents in the early rows.
        return [rows[n] for n in np.random.default_rng([self.documents.seed, number]).permutation(len(rows))]

    def __getitem__(self, index: int) -> Row:
        while self.first_rows[-1] <= index:
            self.first_rows.append(self.first_rows[-1] + len(self.chunk(len(self.first_rows) - 1)))
        number = bisect_right(self.first_rows, index) - 1
        return self.chunk(number)[index - self.first_rows[number]]
