"""Attention whose mask comes as SDPA takes it: one tensor, boolean or additive."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnbench.attention.backend import UnavailableError
from attnbench.attention.compat import inside_torch_func
from attnbench.attention.intercept.blind_queries import attend_with_blind_queries, cannot_wait_for, with_causality
from attnbench.attention.intercept.left_calls import may_be_left_in_a_graph
from attnbench.attention.intercept.router import BatchPlans, Router, autocast_input
from attnbench.attention.layout.masks import real_tokens
from attnbench.attention.layout.order import upload
from attnbench.attention.lengths import Lengths
from attnbench.attention.pattern import Pattern


def attend_with_tensor(
    router: Router,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    pattern: Pattern,
    *,
    bias: Tensor | None = None,
    documents: BatchPlans | None = None,
    **operands: Any,
) -> Tensor:
    """`pattern` says all but the mask and the bias, and `operands` are its own."""
    alone = bias is None and documents is None and not pattern.limits_span and not pattern.has_mask_mod
    if mask is not None and alone and not mask.requires_grad and _reads_the_mask(router, q.device, pattern):
        output: Tensor | None = _attend_as_pattern(router, q, k, v, mask, pattern, operands)
        if output is not None:
            return output
    if mask is not None and mask.dtype != torch.bool and not mask.requires_grad:
        # As SDPA does. In half precision fp32's minimum is -inf, and a query can be left with no key.
        mask = autocast_input(mask)

    def attend(q: Tensor, mask: Tensor | None) -> Tensor:
        whole, given = pattern, bias
        if mask is not None and mask.dtype != torch.bool:
            given, mask = mask if bias is None else bias + mask, None
        if given is not None:
            whole = replace(whole, bias="dense" if given.requires_grad else "constant")
        if mask is not None:
            whole = replace(whole, masked=True)
        return router.attend(q, k, v, whole, bias=given, mask=mask, documents=documents, **operands)

    if mask is None or not _may_have_blind_queries(router, mask, pattern):
        return attend(q, mask)
    if pattern.causal:
        mask = with_causality(mask, q.shape[1], k.shape[1])
    return attend_with_blind_queries(attend, q, k, v, mask, pattern.scale or q.shape[-1] ** -0.5)


def _reads_the_mask(router: Router, device: torch.device, pattern: Pattern) -> bool:
    """After the graph break for that, a refused call could no longer be left to the script."""
    return router.reads_masks(device) and not (router.left is not None and may_be_left_in_a_graph(pattern))


def _may_have_blind_queries(router: Router, mask: Tensor, pattern: Pattern) -> bool:
    # A sink takes a blind query's weight, and the oracle needs no help.
    if pattern.sinks or not router.backend.may_get_patterns or router.recorded is not None:
        return False
    return cannot_wait_for(mask) or (not inside_torch_func() and router.has_blind_queries(mask, pattern.causal))


@torch.compiler.disable(reason="a mask tensor is read on the host, to give this backend the pattern in it")  # type: ignore[untyped-decorator]
def _attend_as_pattern(
    router: Router, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, plain: Pattern, operands: dict[str, Any]
) -> Tensor | None:
    """Attend with the pattern that the mask stands for. Return None if the backend is to get the tensor."""
    reading = router.read_mask(mask, q.shape[0], q.shape[1], k.shape[1])
    # ALiBi and a score_mod go by a key's position, which taking the padded keys out would change.
    if reading is None or (plain.weights_can_underflow and reading.lengths.key_lengths):
        return None
    q, k, v = map(autocast_input, (q, k, v))
    lengths = reading.lengths
    read = replace(plain, causal=reading.causal, window=reading.window) if reading.causal or reading.window else plain
    parts = [(q, read, lengths)]
    if reading.causal and lengths.key_lengths:
        # Real queries never look at padding, so they are plainly causal. Those of the padding see all real keys.
        start = min(lengths.key_lengths)
        tail = replace(Lengths.fixed(len(q), lengths.width - start, lengths.width), key_lengths=lengths.key_lengths)
        parts = [(q, read, Lengths.fixed(len(q), lengths.width)), (q[:, start:], plain, tail)]
    if not all(router.prefers_pattern(queries, k, v, pattern, each) for queries, pattern, each in parts):
        return None
    if not reading.holds_for(q, k, plain):
        if router.takes_masks(q.device):
            return None
        reason = (
            f"the mask only subtracts {reading.depth:,.0f} from a hidden key's score, and the scores could make up for "
            "that. It takes no mask tensor. Hide keys with -inf, or with a boolean mask"
        )
        raise UnavailableError("unsupported", reason, backend=router.backend.name)
    output, *padding = (
        router.attend_as_read(queries, k, v, pattern, each, **operands) for queries, pattern, each in parts
    )
    if padding:
        start, real = lengths.width - padding[0].shape[1], upload(real_tokens(lengths.of_keys), q.device)
        output = torch.cat([output[:, :start], output[:, start:].where(real[:, start:, None, None], padding[0])], dim=1)
    return output if reading.blind is None else output.masked_fill(upload(reading.blind, q.device)[..., None, None], 0)
