"""Stand-ins for flash-attn's dense and varlen functions."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept.router import Router, router_in_charge
from attnbench.attention.pattern import Pattern

_MODULES = ("flash_attn", "flash_attn.flash_attn_interface")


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
) -> Pattern:
    if softcap or alibi_slopes is not None or deterministic or return_attn_probs or block_table is not None:
        raise _refuse("softcap, alibi_slopes, deterministic, return_attn_probs or block_table")
    left, right = window_size
    causal = causal or right == 0
    if not causal and left != right:
        raise _refuse(f"the lopsided window {window_size}")
    return Pattern(causal=causal, window=left + 1 if left >= 0 else None, scale=softmax_scale, dropout=dropout_p)


def _dense(router: Router, q: Tensor, k: Tensor, v: Tensor, *options: Any, **named: Any) -> Tensor:
    pattern = _pattern(*options, **named)
    queries, keys = q.shape[1], k.shape[1]
    if queries == keys or not (pattern.causal or pattern.window):
        return router.attend(q, k, v, pattern)
    # flash-attn aligns its mask to the last query, and a pattern to the first.
    behind = torch.arange(keys - queries, keys, device=q.device)[:, None] - torch.arange(keys, device=q.device)
    mask = behind >= 0 if pattern.causal else behind > -(pattern.window or 0)
    if pattern.window:
        mask = mask & (behind < pattern.window)
    masked = Pattern(masked=True, scale=pattern.scale, dropout=pattern.dropout)
    return router.attend(q, k, v, masked, mask=mask[None, None])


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
    pattern = _pattern(*options, **named)
    return router.attend_between(q[None], k[None], v[None], pattern, cu_seqlens_q, int(max_seqlen_q))[0]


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


_ROUTES: dict[str, Callable[..., Tensor]] = {
    "flash_attn_func": _dense,
    "flash_attn_qkvpacked_func": _dense_qkv,
    "flash_attn_kvpacked_func": _dense_kv,
    "flash_attn_varlen_func": _varlen,
    "flash_attn_varlen_qkvpacked_func": _varlen_qkv,
    "flash_attn_varlen_kvpacked_func": _varlen_kv,
}


def _stand_in(route: Callable[..., Tensor], original: Callable[..., Any] | None) -> Callable[..., Any]:
    def function(*arguments: Any, **named: Any) -> Any:
        router = router_in_charge()
        if router is not None:
            return route(router, *arguments, **named)
        if original is None:
            raise UnavailableError(
                "missing", "flash-attn is not installed: pip install flash-attn --no-build-isolation"
            )
        return original(*arguments, **named)

    function.original = original  # type: ignore[attr-defined]
    return function


def redirect_flash_attn() -> None:
    try:
        package, interface = map(import_module, _MODULES)
    except ImportError:
        return  # the `flash_attn` backend says why
    for name, route in _ROUTES.items():
        if not hasattr(original := getattr(interface, name), "original"):
            stand_in = _stand_in(route, original)
            setattr(package, name, stand_in)
            setattr(interface, name, stand_in)


@contextmanager
def importable() -> Iterator[None]:
    """Lets a file import the six functions on a machine without flash-attn. Other backends can still serve them."""
    package, interface = (module_from_spec(ModuleSpec(name, None, is_package=True)) for name in _MODULES)
    for module in (package, interface):
        vars(module).update({name: _stand_in(route, None) for name, route in _ROUTES.items()})
    vars(package)["flash_attn_interface"] = interface
    before = {name: sys.modules[name] for name in _MODULES if name in sys.modules}  # version 4 has that package too
    sys.modules.update(zip(_MODULES, (package, interface), strict=True))
    try:
        yield
    finally:
        for name in _MODULES:
            del sys.modules[name]
        sys.modules.update(before)
