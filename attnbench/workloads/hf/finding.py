"""Finds transformers' models inside a module, and their switches, without importing transformers."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn


def transformers_models(module: nn.Module) -> list[nn.Module]:
    """Find the outermost transformers models in a module."""
    # Lightning imports transformers, but not this module, which takes seconds.
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(module, modeling.PreTrainedModel):
        return [module]
    return [found for child in module.children() for found in transformers_models(child)]


def checkpointing_switch(model: nn.Module) -> Callable[..., Any] | None:
    """The method that turns checkpointing on. People's own models have the first name, which transformers 6 drops."""
    found = (getattr(model, f"{word}_checkpointing_enable", None) for word in ("gradient", "activation"))
    return next(filter(callable, found), None)
