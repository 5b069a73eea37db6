"""Stand-ins for the dense and varlen functions of FlashAttention 2, 3 and 4."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import UnavailableError, split_heads
from attnbench.attention.intercept.dispatch import Route
from attnbench.attention.intercept.router import Router, pattern_of_call
from attnbench.attention.pattern import Pattern


def _refuse(what: str) -> UnavailableError:
    return UnavailableError("unsupported", f"the model calls flash-attn with {what}, which no backend is given")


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
    left, right = window_size
    causal = causal or right == 0
    if not causal and left != right:
        raise _refuse(f"the lopsided window {window_size}")
    pattern = pattern_of_call(
        causal=causal,
        window=left + 1 if left >= 0 else None,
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
    if cu_seqlens_q is not cu_seqlens_k:
        if router.recorded is not None and not torch.equal(cu_seqlens_q, cu_seqlens_k):
            raise _refuse("other cu_seqlens for the keys than for the queries")
        torch._assert_async((cu_seqlens_q == cu_seqlens_k).all())
    pattern, operands = _pattern(*options, **named)
    return router.attend_between(q[None], k[None], v[None], pattern, cu_seqlens_q, int(max_seqlen_q), **operands)[0]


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


# Versions 3 and 4 have other parameters. Of those that version 2 lacks, these only tune the kernel.
_TUNING = ("num_splits", "pack_gqa", "sm_margin")


def _as_version_2(others: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
    kept = {name: named[name] for name in ("softmax_scale", "causal", "softcap", "learnable_sink") if name in named}
    window = [-1 if side is None else side for side in named.get("window_size", (-1, -1))]
    lost = [name for name, x in named.items() if name not in (*kept, "window_size", *_TUNING) and _is_set(x)]
    if lost or any(map(_is_set, others)):
        raise _refuse(", ".join(lost) or "arguments by position beyond `causal`")
    return kept | {"window_size": (window[0], window[1])}


def _is_set(value: Any) -> bool:
    return isinstance(value, Tensor) or bool(value)


def _dense_3(
    router: Router,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *others: Any,
    **named: Any,
) -> Tensor:
    return _dense(router, q, k, v, softmax_scale=softmax_scale, causal=causal, **_as_version_2(others, named))


def _dense_qkv_3(router: Router, qkv: Tensor, *options: Any, num_heads_q: int | None = None, **named: Any) -> Tensor:
    q, k, v = qkv.unbind(2) if num_heads_q is None else split_heads(qkv, (qkv.shape[2] - num_heads_q) // 2)
    return _dense_3(router, q, k, v, *options, **named)


def _varlen_3(
    router: Router,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *others: Any,
    **named: Any,
) -> Tensor:
    return _varlen(
        router, q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **_as_version_2(others, named)
    )


def _dense_4(router: Router, q: Tensor, k: Tensor, v: Tensor, *others: Any, **named: Any) -> tuple[Tensor, None]:
    return _dense(router, q, k, v, **_as_version_2(others, named)), None


def _varlen_4(
    router: Router,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *others: Any,
    **named: Any,
) -> tuple[Tensor, None]:
    options = _as_version_2(others, named | {"qv": qv})
    if cu_seqlens_q is None and cu_seqlens_k is None:
        return _dense(router, q, k, v, **options), None
    if cu_seqlens_q is None or cu_seqlens_k is None:
        raise _refuse("cu_seqlens for only one of the queries and the keys")
    longest = len(q) if max_seqlen_q is None else max_seqlen_q
    return _varlen(router, q, k, v, cu_seqlens_q, cu_seqlens_k, longest, longest, **options), None


_ROUTES_3: dict[str, Route] = {
    "flash_attn_func": _dense_3,
    "flash_attn_qkvpacked_func": _dense_qkv_3,
    "flash_attn_varlen_func": _varlen_3,
}
# By the module that defines them. Its package then imports the stand-ins.
BY_MODULE: dict[str, dict[str, Route]] = {
    "flash_attn.flash_attn_interface": ROUTES,
    "flash_attn_interface": _ROUTES_3,
    "flash_attn_3.flash_attn_interface": _ROUTES_3,
    "flash_attn.cute.interface": {"flash_attn_func": _dense_4, "flash_attn_varlen_func": _varlen_4},
}
