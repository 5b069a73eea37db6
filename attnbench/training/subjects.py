"""Picks the kind of subject that a cell's model is."""

from pathlib import Path

import torch

from attnbench.config.schema import CellConfig
from attnbench.config.subjects import HfSettings, OwnSettings
from attnbench.training.operator import OperatorSubject
from attnbench.training.own import OwnSubject
from attnbench.training.reference import ReferenceSubject
from attnbench.training.subject import Subject


def make_subject(config: CellConfig, device: torch.device, data_cache: Path) -> Subject:
    if config.op:
        return OperatorSubject(config, device, data_cache)
    if isinstance(config.model, OwnSettings):
        return OwnSubject(config, device, data_cache)
    if isinstance(config.model, HfSettings):
        from attnbench.training.hf.subject import HfSubject  # transformers takes seconds to import

        return HfSubject(config, device, data_cache)
    return ReferenceSubject(config, device, data_cache)
