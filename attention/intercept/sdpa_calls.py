"""A stand-in for torch.nn.functional.scaled_dot_product_attention."""

import traceback
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.jit._builtins import _register_builtin
from torch.nn import functional
from torch.nn.attention import SDPBackend
from torch.nn.attention.bias import CausalBias, CausalVariant

from attnbench.attention.backend import UnavailableError, repeat_kv
from attnbench.attention.bypass import REDIRECTION
from attnbench.attention.compat import sdpa_choice, torch_sdpa, without_dispatch_modes
from attnbench.attention.intercept.dispatch import dispatch
from attnbench.attention.intercept.router import Router, autocast_input, pattern_of_call
from attnbench.attention.intercept.tensor_masks import attend_with_tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    dropout_p = 0.0 if REDIRECTION.without_dropout else dropout_p
    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return dispatch(_route, _original, arguments, {})  # type: ignore[no-any-return]


def _original(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if isinstance(attn_mask, CausalBias):
        return CausalBias._dispatch(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    return torch_sdpa(*arguments, scale=scale, enable_gqa=enable_gqa)


def _route(
    router: Router,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    if isinstance(attn_mask, CausalBias):
        is_causal = attn_mask.variant == CausalVariant.UPPER_LEFT or attn_mask.seq_len_q == attn_mask.seq_len_kv
        attn_mask = None if is_causal else attn_mask._materialize(query.device)
    if query.is_nested:
        raise UnavailableError("unsupported", "the model hands SDPA nested tensors, which cannot be redirected")
    leading = query.shape[:-3]
    q, k, v = [_as_4d(x, leading).transpose(1, 2) for x in (query, key, value)]
    if key.shape[:-2] != query.shape[:-2] or value.shape[:-2] != key.shape[:-2]:
        q, k, v = _broadcast(q, k, v)
    mask = None if attn_mask is None else _as_4d(attn_mask, leading)
    before = len(router.recorded or ())
    pattern = pattern_of_call(causal=is_causal, scale=scale, dropout=dropout_p)
    output = attend_with_tensor(router, q, k, v, _for_all_heads(mask), pattern)
    if q.stride(2) < q.stride(1) and output.stride(2) > output.stride(1):
        output = output.contiguous()  # the fused kernels keep a token's heads together, and scripts `view` that
    output = output.transpose(1, 2)
    if router.recorded is not None and not _is_fused([query, key, value], attn_mask, dropout_p, is_causal, enable_gqa):
        redirected = [repeat_kv(x, q.shape[2]).transpose(1, 2) for x in (q, k, v)]
        if _is_fused(redirected, None if mask is None else mask.contiguous(), dropout_p, is_causal):
            router.unfused_as_written.append(traceback.extract_stack())
            router.amend_recorded(before, unfused_because=_what_redirection_changes(query, key, attn_mask))
    if router.recorded is not None:
        router.amend_recorded(before, slow_as_written=_slow_paths(mask))
    if len(leading) > 1:
        return output.reshape(*leading, *output.shape[1:])
    return output[(0,) * (4 - max(query.ndim, key.ndim))] if max(query.ndim, key.ndim) < 4 else output


def _broadcast(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Expand only what must be, since each view costs the host time in both passes."""
    rows, kv_heads = max(q.shape[0], k.shape[0], v.shape[0]), max(k.shape[2], v.shape[2])
    return [
        x if (x.shape[0], x.shape[2]) == (rows, heads) else x.expand(rows, -1, heads, -1)
        for x, heads in ((q, max(q.shape[2], kv_heads)), (k, kv_heads), (v, kv_heads))
    ]


def _for_all_heads(mask: Tensor | None) -> Tensor | None:
    """A mask that is only expanded over the heads is handed on once, since SDPA would copy it for each."""
    if mask is None or mask.requires_grad or mask.shape[1] == 1 or mask.stride(1):
        return mask
    return mask[:, :1]


def _slow_paths(mask: Tensor | None) -> tuple[str, ...]:
    """Point out a boolean mask for each head and query, which SDPA turns into floats as large as the scores."""
    if mask is None or mask.dtype != torch.bool or 1 in mask.shape[1:3]:
        return ()
    return (
        f"in every call SDPA turns the boolean mask into {' × '.join(map(str, mask.shape))} floats, "
        "which it would not do for a float mask, or one that is not expanded over the heads",
    )


def _what_redirection_changes(query: Tensor, key: Tensor, mask: Tensor | None) -> tuple[str, ...]:
    if query.ndim != 4:
        return (f"q has {query.ndim} dimensions and not 4",)
    causes = {
        "k and v have fewer rows or heads than q": key.shape[:-2] != query.shape[:-2],
        "the mask has 3 dimensions and not 4": mask is not None and mask.ndim == 3,
        "the mask's last dimension is not contiguous": mask is not None and mask.stride(-1) != 1,
    }
    return tuple(cause for cause, holds in causes.items() if holds)


def _is_fused(qkv: list[Tensor], mask: Tensor | None, dropout: float, causal: bool, grouped: bool = False) -> bool:
    """Whether SDPA would pick a fused kernel for these arguments."""
    q, k, v = map(autocast_input, qkv)
    if mask is not None and mask.is_floating_point():
        mask = mask.to(q.dtype)
    with without_dispatch_modes():  # a question is no work of the model's
        choice = sdpa_choice(q, k, v, mask, dropout, causal, enable_gqa=grouped)
    return bool(choice != SDPBackend.MATH.value)


def _as_4d(x: Tensor, leading: torch.Size) -> Tensor:
    if len(leading) > 1 and x.ndim > 3:
        return x.expand(*leading, -1, -1, -1).flatten(0, -4)
    return x[(None,) * (4 - x.ndim)] if x.ndim < 4 else x


def redirect_sdpa() -> None:
    if functional.scaled_dot_product_attention is scaled_dot_product_attention:
        return
    # The compiler takes nn.MultiheadAttention's function whole, and would run our plans on fake tensors. It finds such
    # functions by identity, in a table that it fills once, so it traces into a copy.
    torch._dynamo.trace_rules.get_torch_obj_rule_map()
    whole = functional.multi_head_attention_forward
    copy = FunctionType(whole.__code__, whole.__globals__, whole.__name__, whole.__defaults__)
    functional.multi_head_attention_forward = copy
    check = vars(functional)["_check_key_padding_mask"]  # its message cannot be traced

    def check_unless_compiling(*arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            check(*arguments)

    vars(functional)["_check_key_padding_mask"] = check_unless_compiling
    # TorchScript cannot compile the stand-ins, so it gets PyTorch's own functions.
    vars(check_unless_compiling)["__prepare_scriptable__"] = lambda: check
    _register_builtin(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    functional.scaled_dot_product_attention = scaled_dot_product_attention  # type: ignore[assignment]
