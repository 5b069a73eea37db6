"""Makes two passes comparable that would draw different random numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from attnbench.attention.bypass import REDIRECTION

_NOISE = (torch.randn, torch.rand, torch.randn_like, torch.rand_like)
# Each with the place and the name of its rate.
_DROPOUTS: dict[Any, tuple[int, str]] = {
    **dict.fromkeys((functional.dropout, torch.dropout, functional.alpha_dropout), (1, "p")),
    **dict.fromkeys((functional.dropout1d, functional.dropout2d, functional.dropout3d), (1, "p")),
    functional.multi_head_attention_forward: (10, "dropout_p"),
}


def _traceable(function: Any) -> Any:
    """Under any mode, Dynamo looks into this method and breaks the graph at its `super()`."""
    return torch.unflatten if function is Tensor.unflatten else function


class _NoiseInFp32(TorchFunctionMode):
    """Draws noise in fp32 and casts it, so that passes in two dtypes get the same numbers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _NOISE or "out" in kwargs:
            return _traceable(func)(*args, **kwargs)
        like = args[0].dtype if args and isinstance(args[0], Tensor) else torch.get_default_dtype()
        return func(*args, **{**kwargs, "dtype": torch.float32}).to(kwargs.get("dtype") or like)


class _NoDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _DROPOUTS:
            return _traceable(func)(*args, **kwargs)
        place, name = _DROPOUTS[func]
        if len(args) > place:
            return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
        return func(*args, **{**kwargs, name: 0.0})


@contextmanager
def same_draws() -> Iterator[None]:
    """From one seed, eager and compiled code in any precision then draw the same noise."""
    with _NoiseInFp32(), torch._inductor.config.patch(fallback_random=True):
        yield


@contextmanager
def without_dropout() -> Iterator[None]:
    """Each kernel drops other elements. Unlike eval mode, this leaves the rest of a model as it trains."""
    REDIRECTION.without_dropout = True
    try:
        with _NoDropout():
            yield
    finally:
        REDIRECTION.without_dropout = False
