"""Stand-ins for NATTEN's na1d, na2d and na3d, and for the function that its modules call."""

from typing import Any

from torch import Tensor

from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept.router import Router, pattern_of_call
from attnbench.attention.pattern import Neighborhood

_ADDITIONS = ("additional_keys", "additional_values", "return_lse")


def _route(
    router: Router,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kernel_size: Any,
    stride: Any = 1,
    dilation: Any = 1,
    is_causal: Any = False,
    scale: float | None = None,
    *others: Any,
    **named: Any,  # but for the additions, these choose and tune the kernel that a backend replaces
) -> Tensor:
    added = [name for name in _ADDITIONS if named.get(name) is not None and named[name] is not False]
    if added or any(other is not None for other in others[:2]):
        what = " and ".join(added) or "additional keys"
        raise UnavailableError("unsupported", f"the model calls NATTEN with {what}, which no backend is given")
    grid = tuple(query.shape[1:-2])
    axes: Any = [
        tuple(x) if isinstance(x, list | tuple) else (x,) * len(grid)
        for x in (kernel_size, dilation, stride, False if is_causal is None else is_causal)
    ]
    q, k, v = (x.flatten(1, -3) for x in (query, key, value))
    output = router.attend(q, k, v, pattern_of_call(neighborhood=Neighborhood(grid, *axes), scale=scale))
    return output.reshape(*query.shape[:-1], value.shape[-1])


ROUTES = dict.fromkeys(("na1d", "na2d", "na3d"), _route)
BY_MODULE = {"natten.functional": ROUTES, "natten.modules": {"neighborhood_attention_generic": _route}}
