"""Picks the data that a cell's settings name."""

from pathlib import Path

import torch

from attnbench.config.data import DataSettings
from attnbench.config.schema import CellConfig
from attnbench.data.batch import Batches, Split
from attnbench.data.clip_folder import ClipFolder
from attnbench.data.clips import ClipBatches
from attnbench.data.corpus import synthetic_corpus, text_corpus
from attnbench.data.tokens import Objective, TokenBatches
from attnbench.models.settings import LanguageSettings, VideoSettings


def token_batches(
    settings: DataSettings, vocab: int, objective: Objective, seed: int, cache: Path, split: Split | None = None
) -> TokenBatches:
    assert settings.seq_len
    if settings.name == "text":
        corpus = text_corpus(settings, cache, whole=split is not None)
    else:
        corpus = synthetic_corpus(vocab, settings.seq_len)
    return TokenBatches(corpus.part(split, settings.seq_len), settings, vocab, objective, seed)


def data_notes(settings: DataSettings, cache: Path) -> list[str]:
    return list(text_corpus(settings, cache, whole=False).notes) if settings.name == "text" else []


def reference_batches(
    config: CellConfig, seed: int, cache: Path, device: torch.device, split: Split | None = None
) -> Batches:
    model = config.model
    if isinstance(model, VideoSettings) and config.data.path:
        return ClipFolder(Path(config.data.path), model, config.data.rows, seed, split)
    if isinstance(model, VideoSettings):
        return ClipBatches(model, config.data.rows, seed, device)
    assert isinstance(model, LanguageSettings)
    return token_batches(config.data, model.vocab, model.objective, seed, cache, split)
