"""Picks the kind of subject that a cell's model is."""

from pathlib import Path

import torch

from attnbench.config.schema import CellConfig
from attnbench.training.reference import ReferenceSubject
from attnbench.training.subject import Subject


def make_subject(config: CellConfig, device: torch.device, data_cache: Path) -> Subject:
    return ReferenceSubject(config, device, data_cache)
