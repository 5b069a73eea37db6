"""`attnbench.use`: one of our backends in somebody else's training script."""

from collections.abc import Mapping
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from attnbench.attention.backend import Backend
from attnbench.attention.intercept.router import Router
from attnbench.attention.module import connect
from attnbench.attention.registry import get_backend
from attnbench.verify.as_it_trains import CheckingRouter
from attnbench.versions import require_recent
from attnbench.workloads.hf.finding import transformers_models

_routers: WeakKeyDictionary[nn.Module, Router] = WeakKeyDictionary()
_checking: WeakSet[CheckingRouter] = WeakSet()


def use(model: nn.Module, backend: str | Mapping[str, str]) -> None:
    """Make a transformers model, or a model that holds one or holds `Attention` modules, compute with `backend`."""
    chosen = get_backend(backend)
    chosen.load()
    found = connect(model, _checking_router(chosen))
    for theirs in transformers_models(model):
        require_recent("transformers", "`use` on a transformers model")
        from attnbench.workloads.hf.interface import Interface

        if not theirs._can_set_attn_implementation():  # type: ignore[operator]
            raise ValueError(f"{type(theirs).__name__} does not use transformers' AttentionInterface")
        if theirs in _routers:
            _routers[theirs].switch(chosen)
        else:
            _routers[theirs] = _checking_router(chosen)
            Interface(theirs, _routers[theirs]).follow(theirs)  # type: ignore[arg-type]
        found = True
    if not found:
        raise ValueError(f"{type(model).__name__} holds no transformers model and no attnbench.attention.Attention")


def _checking_router(backend: Backend) -> Router:
    _check_before_each_update()
    _checking.add(router := CheckingRouter(backend))
    return router


@cache
def _check_before_each_update() -> None:
    def check(*_: Any) -> None:
        # One that has failed fails each later call too, and must not stop the training of another model.
        for router in [router for router in _checking if not router.has_failed]:
            router.check()

    register_optimizer_step_pre_hook(torch.compiler.disable(check))
