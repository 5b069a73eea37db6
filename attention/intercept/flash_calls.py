"""Stand-ins for the dense and varlen functions of FlashAttention 2, 3 and 4.

`ROUTES` take version 2's arguments. `route_for` reads the call of any other version or build as one of those.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from attnbench.attention.backend import split_heads
from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.parameters import Parameters, refusal
from attnbench.attention.intercept.returns import always_returns_a_pair
from attnbench.attention.intercept.router import Router, pattern_of_call
from attnbench.attention.intercept.statistics import NotComputed
from attnbench.attention.pattern import Pattern

_LIBRARY = "flash-attn"
_refuse = partial(refusal, _LIBRARY)


def span_of(library: str, window_size: Sequence[int | None], causal: bool = False) -> tuple[bool, int | None]:
    """Read how far a query sees to its left and right as a pattern's `causal` and `window`."""
    left, right, *more = [-1 if side is None else side for side in window_size]
    causal = causal or right == 0
    if any(more):
        raise refusal(library, f"the window {window_size}")
    if not causal and left != right:
        raise refusal(library, f"the lopsided window {window_size}")
    return causal, left + 1 if left >= 0 else None


def _pattern(
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    learnable_sink: Tensor | None = None,
) -> tuple[Pattern, dict[str, Any]]:
    """Read version 2's arguments, and version 4's sinks, as a pattern and its operands."""
    if deterministic or return_attn_probs or block_table is not None:
        raise _refuse("deterministic, return_attn_probs or block_table")
    if alibi_slopes is not None and alibi_slopes.ndim > 1:
        raise _refuse("other alibi_slopes for each row")
    causal, window = span_of(_LIBRARY, window_size, causal)
    pattern = pattern_of_call(
        causal=causal,
        window=window,
        scale=softmax_scale,
        dropout=dropout_p,
        softcap=softcap or None,
        sinks=learnable_sink is not None,
        alibi=False if alibi_slopes is None else "given",
    )
    return pattern, {"sinks": learnable_sink, "alibi_slopes": alibi_slopes}


def _dense(router: Router, q: Tensor, k: Tensor, v: Tensor, *options: Any, **named: Any) -> Tensor:
    pattern, operands = _pattern(*options, **named)
    queries, keys = q.shape[1], k.shape[1]
    if queries != keys and pattern.alibi:
        raise _refuse("alibi_slopes and unequal lengths")
    if queries == keys or not (pattern.causal or pattern.window):
        return router.attend(q, k, v, pattern, **operands)
    # flash-attn aligns its mask to the last query, and a pattern to the first.
    behind = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    mask = behind >= 0 if pattern.causal else behind > -(pattern.window or 0)
    if pattern.window:
        mask = mask & (behind < pattern.window)
    masked = replace(pattern, causal=False, window=None, masked=True)
    return router.attend(q, k, v, masked, mask=mask[None, None], **operands)


def _varlen(
    router: Router,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *options: Any,
    **named: Any,
) -> Tensor:
    pattern, operands = _pattern(*options, **named)
    bounds = (cu_seqlens_q, int(max_seqlen_q), cu_seqlens_k)
    return router.attend_between(q[None], k[None], v[None], pattern, *bounds, **operands)[0]


def _dense_qkv(router: Router, qkv: Tensor, *options: Any, **named: Any) -> Tensor:
    return _dense(router, *qkv.unbind(2), *options, **named)


def _dense_kv(router: Router, q: Tensor, kv: Tensor, *options: Any, **named: Any) -> Tensor:
    return _dense(router, q, *kv.unbind(2), *options, **named)


def _varlen_qkv(
    router: Router, qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *options: Any, **named: Any
) -> Tensor:
    q, k, v = qkv.unbind(1)
    return _varlen(router, q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **named)


def _varlen_kv(router: Router, q: Tensor, kv: Tensor, *options: Any, **named: Any) -> Tensor:
    k, v = kv.unbind(1)
    return _varlen(router, q, k, v, *options, **named)


ROUTES: dict[str, Route] = {
    "flash_attn_func": _dense,
    "flash_attn_qkvpacked_func": _dense_qkv,
    "flash_attn_kvpacked_func": _dense_kv,
    "flash_attn_varlen_func": _varlen,
    "flash_attn_varlen_qkvpacked_func": _varlen_qkv,
    "flash_attn_varlen_kvpacked_func": _varlen_kv,
}


_TENSORS = ("q", "k", "v", "kv", "qkv")
_BOUNDS = ("cu_seqlens", "max_seqlen", "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
_OPTIONS = (
    *("dropout_p", "softmax_scale", "causal", "window_size", "softcap", "alibi_slopes", "learnable_sink"),
    *("deterministic", "return_attn_probs", "block_table"),
)
_TUNING = ("num_splits", "pack_gqa", "sm_margin")
# When a function returns `lse` beside its output. Version 4 has None there unless it is asked for or needs gradients.
_Lse = Literal["never", "always", "if needed", "unknown"]


def _any_version(name: str, parameters: Parameters, lse: _Lse, router: Router, *arguments: Any, **named: Any) -> Any:
    if lse == "unknown":
        raise _refuse("a build whose source is missing, so that what it returns is not known")
    known = (*_TENSORS, *_BOUNDS, *_OPTIONS, "num_heads_q", *(["return_lse"] if lse == "if needed" else []))
    given = parameters.read(arguments, named, known, _TUNING)
    tensors = [given[each] for each in _TENSORS if each in given]
    bounds = {each: given[each] for each in _BOUNDS if each in given}
    options = {each: given[each] for each in _OPTIONS if each in given}
    if (heads := given.get("num_heads_q")) is not None:
        name, tensors = "flash_attn_func", list(split_heads(tensors[0], (tensors[0].shape[2] - heads) // 2))
    if name == "flash_attn_varlen_func":
        output = _varlen_or_dense(router, tensors, options, **bounds)
    else:
        output = ROUTES[name](router, *tensors, *bounds.values(), **options)
    if lse == "never":
        return output
    trains = any(x is not None and x.requires_grad for x in (*tensors, options.get("learnable_sink")))
    has_lse = lse == "always" or given.get("return_lse") or trains
    return output, NotComputed(router, "lse", _LIBRARY) if has_lse else None


def _varlen_or_dense(
    router: Router,
    qkv: list[Tensor],
    options: dict[str, Any],
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> Tensor:
    """Version 4 lets a varlen call leave its bounds out."""
    q, k, v = qkv
    if cu_seqlens_q is None and cu_seqlens_k is None:
        return _dense(router, q, k, v, **options)
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise _refuse("cu_seqlens for only one of the queries and the keys")
    longest = q.shape[0] if max_seqlen_q is None else max_seqlen_q
    return _varlen(router, q, k, v, cu_seqlens_q, cu_seqlens_k, longest, longest, **options)


def route_for(name: str, function: Callable[..., Any]) -> Route:
    parameters = Parameters.of(_LIBRARY, function)
    return partial(_any_version, name, parameters, _when_it_returns_lse(function, parameters))


def _when_it_returns_lse(function: Callable[..., Any], parameters: Parameters) -> _Lse:
    if "dropout_p" in parameters.defaults:  # version 2
        return "never"
    if "learnable_sink" in parameters.defaults:  # version 4
        return "if needed"
    try:
        return "always" if always_returns_a_pair(function) else "never"
    except (OSError, TypeError, AttributeError):
        return "unknown"


# By the module that defines them. Its package then imports the stand-ins.
BY_MODULE = dict.fromkeys(
    (
        "flash_attn.flash_attn_interface",
        "flash_attn_interface",
        "flash_attn_3.flash_attn_interface",
        "flash_attn.cute.interface",
    ),
    tuple(ROUTES),
)
