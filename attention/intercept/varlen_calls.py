"""A stand-in for torch.nn.attention.varlen.varlen_attn."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.flash_calls import span_of
from attnbench.attention.intercept.parameters import Parameters, refusal
from attnbench.attention.intercept.router import Router, pattern_of_call
from attnbench.attention.intercept.statistics import NotComputed

_LIBRARY = "varlen_attn"
_KNOWN = ("query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "return_aux", "scale", "window_size")
_TUNING = ("max_k", "enable_gqa", "num_splits")  # the tensors tell the first two


def _route(parameters: Parameters, router: Router, *arguments: Any, **named: Any) -> Tensor | tuple[Tensor, Any]:
    given = parameters.read(arguments, named, _KNOWN, _TUNING)
    if given["cu_seq_k"] is None:
        raise refusal(_LIBRARY, "no cu_seq_k")
    causal, window = span_of(_LIBRARY, given["window_size"])
    pattern = pattern_of_call(causal=causal, window=window, scale=given["scale"])
    q, k, v = given["query"][None], given["key"][None], given["value"][None]
    output = router.attend_between(q, k, v, pattern, given["cu_seq_q"], int(given["max_q"]), given["cu_seq_k"])[0]
    if given["return_aux"] is not None and given["return_aux"].lse:
        return output, NotComputed(router, "lse", _LIBRARY)
    return output


def route_for(name: str, function: Callable[..., Any]) -> Route:
    return partial(_route, Parameters.of(_LIBRARY, function))


BY_MODULE = {"torch.nn.attention.varlen": ("varlen_attn",)}
