"""Stand-ins for NATTEN's na1d, na2d and na3d, and for the function that its modules call."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.parameters import Parameters
from attnbench.attention.intercept.router import Router, pattern_of_call
from attnbench.attention.intercept.statistics import NotComputed
from attnbench.attention.pattern import Neighborhood

_LIBRARY = "NATTEN"
_IN_EVERY_RELEASE = ("query", "key", "value", "kernel_size")  # in this order
_KNOWN = (*_IN_EVERY_RELEASE, "stride", "dilation", "is_causal", "scale", "return_lse")
# These choose and tune the kernel that a backend replaces.
_TUNING = (
    *("backend", "q_tile_shape", "kv_tile_shape", "backward_q_tile_shape", "backward_kv_tile_shape"),
    *("backward_kv_splits", "backward_use_pt_reduction", "run_persistent_kernel", "kernel_schedule", "torch_compile"),
    *("attention_kwargs", "xformers_kwargs", "try_fuse_additional_kv"),
)


def _any_release(parameters: Parameters, router: Router, *arguments: Any, **named: Any) -> Any:
    given = parameters.read(arguments, named, _KNOWN, _TUNING)
    returns_lse = given.pop("return_lse", False)
    output = _route(router, **given)
    return (output, NotComputed(router, "lse", _LIBRARY)) if returns_lse else output


def _route(
    router: Router,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Any,
    *,
    stride: Any = 1,
    dilation: Any = 1,
    is_causal: Any = False,
    scale: float | None = None,
) -> Tensor:
    grid = tuple(query.shape[1:-2])
    axes: Any = [
        tuple(x) if isinstance(x, list | tuple) else (x,) * len(grid)
        for x in (kernel_size, dilation, stride, False if is_causal is None else is_causal)
    ]
    q, k, v = (x.flatten(1, -3) for x in (query, key, value))
    output = router.attend(q, k, v, pattern_of_call(neighborhood=Neighborhood(grid, *axes), scale=scale))
    return output.reshape(*query.shape[:-1], value.shape[-1])


def route_for(name: str, function: Callable[..., Any]) -> Route:
    return partial(_any_release, Parameters.of(_LIBRARY, function))


# For a machine without NATTEN, where nothing tells which release a model was written for.
ROUTES: dict[str, Route] = dict.fromkeys(
    ("na1d", "na2d", "na3d"), partial(_any_release, Parameters(_LIBRARY, _IN_EVERY_RELEASE, {}))
)
BY_MODULE = {"natten.functional": tuple(ROUTES), "natten.modules": ("neighborhood_attention_generic",)}
