"""Finds transformers' models inside a module, without importing transformers."""

import sys

from torch import nn


def transformers_models(module: nn.Module) -> list[nn.Module]:
    """Find the outermost transformers models in a module."""
    # Lightning imports transformers, but not this module, which takes seconds.
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(module, modeling.PreTrainedModel):
        return [module]
    return [found for child in module.children() for found in transformers_models(child)]
