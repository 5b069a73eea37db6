"""Picks the data that a cell's settings name."""

from pathlib import Path

from attnbench.config.schema import CellConfig, DataSettings
from attnbench.data.batch import Batches
from attnbench.data.corpus import synthetic_corpus, text_corpus
from attnbench.data.tokens import Objective, TokenBatches


def token_batches(settings: DataSettings, vocab: int, objective: Objective, seed: int, cache: Path) -> TokenBatches:
    assert settings.seq_len
    corpus = text_corpus(settings, cache) if settings.name == "text" else synthetic_corpus(vocab, settings.seq_len)
    return TokenBatches(corpus, settings, vocab, objective, seed)


def reference_batches(config: CellConfig, seed: int, cache: Path) -> Batches:
    return token_batches(config.data, config.model.vocab, "next", seed, cache)
