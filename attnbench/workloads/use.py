"""`attnbench.use`: one of our backends in somebody else's training script."""

import sys
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from torch import nn

from attnbench.attention.intercept.router import Router
from attnbench.attention.module import connect
from attnbench.attention.registry import get_backend

_routers: WeakKeyDictionary[nn.Module, Router] = WeakKeyDictionary()


def use(model: nn.Module, backend: str | Mapping[str, str]) -> None:
    """Make a transformers model, or a model that holds one or holds `Attention` modules, compute with `backend`."""
    chosen = get_backend(backend)
    chosen.load()
    found = connect(model, Router(chosen))
    for theirs in transformers_models(model):
        from attnbench.workloads.hf.interface import Interface

        if not theirs._can_set_attn_implementation():  # type: ignore[operator]
            raise ValueError(f"{type(theirs).__name__} does not use transformers' AttentionInterface")
        if theirs in _routers:
            _routers[theirs].switch(chosen)
        else:
            _routers[theirs] = Router(chosen)
            Interface(theirs, _routers[theirs]).follow(theirs)  # type: ignore[arg-type]
        found = True
    if not found:
        raise ValueError(f"{type(model).__name__} holds no transformers model and no attnbench.attention.Attention")


def transformers_models(module: nn.Module) -> list[nn.Module]:
    """Find the outermost transformers models in a module."""
    # Lightning imports transformers, but not this module, which takes seconds.
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling and isinstance(module, modeling.PreTrainedModel):
        return [module]
    return [found for child in module.children() for found in transformers_models(child)]
