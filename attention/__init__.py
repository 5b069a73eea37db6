"""Attention patterns and the backends that compute them. Tensors are [batch, tokens, heads, head_dim] throughout."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if __name__ != "attnbench.attention":
    # A checkout also shows this folder as a top-level package, which would come with a registry of its own.
    raise ImportError(f"import this package as `attnbench.attention`, not as `{__name__}`")

if TYPE_CHECKING:
    from attnbench.attention.backend import Kernels as Kernels
    from attnbench.attention.backend import Library as Library
    from attnbench.attention.backend import Plan as Plan
    from attnbench.attention.catalog import Option as Option
    from attnbench.attention.lengths import Lengths as Lengths
    from attnbench.attention.module import Attention as Attention
    from attnbench.attention.pattern import Buckets as Buckets
    from attnbench.attention.pattern import Neighborhood as Neighborhood
    from attnbench.attention.pattern import Pattern as Pattern
    from attnbench.attention.registry import register as register

_HOMES = {
    "Attention": "module",
    "Buckets": "pattern",
    "Kernels": "backend",
    "Lengths": "lengths",
    "Library": "backend",
    "Neighborhood": "pattern",
    "Option": "catalog",
    "Pattern": "pattern",
    "Plan": "backend",
    "register": "registry",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # On demand, so that reading a config can use `catalog` and `pattern` without waiting for torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
