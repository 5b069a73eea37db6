"""Batches of tokens, with the targets of next-token or masked-token training."""

import math
from random import Random
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from attnbench.attention.lengths import Lengths
from attnbench.config.data import DataSettings
from attnbench.data.batch import Batch
from attnbench.data.corpus import Corpus
from attnbench.data.rows import Documents, PackedRows, Row
from attnbench.errors import InputError
from attnbench.models.fast.loss import IGNORE
from attnbench.models.layers import MASKED_SHARE

Objective = Literal["next", "masked"]


class TokenBatches:
    def __init__(self, corpus: Corpus, settings: DataSettings, vocab: int, objective: Objective, seed: int) -> None:
        assert settings.seq_len
        self.corpus, self.settings, self.vocab, self.objective, self.seed = corpus, settings, vocab, objective, seed
        self.width, self.tokens = settings.seq_len, corpus.tokens
        if settings.batching != "fixed":
            self.documents = Documents(corpus, settings, self.width, seed)
        elif len(corpus.tokens) <= self.width:
            raise InputError(f"the data has {len(corpus.tokens)} tokens, and one row needs {self.width + 1}")
        if settings.batching == "packed":
            self.packed = PackedRows(self.documents)

    def __getitem__(self, index: int) -> Batch:
        # A row depends on its number alone, so two devices see what one sees with twice the batch.
        numbers = range(index * self.settings.rows, (index + 1) * self.settings.rows)
        rows = self._rows(numbers)
        shape = (len(rows), self.width)
        ids, positions, successors = np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.full(shape, IGNORE)
        # A fixed row is a stretch of the stream, so its last token has a successor too.
        beyond = int(self.settings.batching == "fixed")
        for number, row in enumerate(rows):
            at = 0
            for start, length in row:
                tokens = self.tokens[start : start + length + beyond]
                ids[number, at : at + length] = tokens[:length]
                positions[number, at : at + length] = np.arange(length)
                successors[number, at : at + len(tokens[1:])] = tokens[1:]
                at += length
        if ids.min() < 0:
            raise InputError(f"the data holds the token {ids.min()}, and no token is negative")
        if (highest := max(ids.max(), successors.max())) >= self.vocab:
            raise InputError(
                f"the data holds token {highest}, but the model's vocabulary has {self.vocab}. "
                "Raise model.vocab, or the vocabulary's size in model.args"
            )
        lengths = Lengths(tuple(tuple(length for _, length in row) for row in rows), self.width, self.settings.batching)
        arrays: dict[str, NDArray[Any]] = {"input_ids": ids, "positions": positions, "labels": successors}
        if self.objective == "masked":
            arrays |= self._mask(ids, lengths, numbers)
        return Batch({name: torch.from_numpy(array) for name, array in arrays.items()}, lengths)

    def _mask(self, ids: NDArray[Any], lengths: Lengths, numbers: range) -> dict[str, NDArray[Any]]:
        """Hides some real tokens in `ids`. The count of places is the same in every batch, so no graph is new."""
        shape = (len(ids), math.ceil(MASKED_SHARE * self.width))
        places, labels = np.zeros(shape, np.int64), np.full(shape, IGNORE)
        for number, row in enumerate(lengths.rows):
            random = np.random.default_rng([self.seed, numbers[number], 1])
            hidden = random.choice(sum(row), math.ceil(MASKED_SHARE * sum(row)), replace=False)
            places[number, : len(hidden)], labels[number, : len(hidden)] = hidden, ids[number, hidden]
            ids[number, hidden] = self.vocab - 1
        return {"masked": places, "labels": labels}

    def _rows(self, numbers: range) -> list[Row]:
        if self.settings.batching == "packed":
            return [self.packed[number] for number in numbers]
        if self.settings.batching == "padded":
            return [[document] for document in self.documents.take(numbers.start, len(numbers))]
        room = len(self.corpus.tokens) - self.width
        return [[(Random(self.seed << 64 | number).randrange(room), self.width)] for number in numbers]
