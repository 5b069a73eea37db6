"""What the variable-length kernels share: taking padding out, and the cu_seqlens of documents."""

from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from attnbench.attention.backend import Backend, Plan
from attnbench.attention.layout.masks import real_tokens
from attnbench.attention.layout.order import Gathered, Order, gathered, upload
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

# Sizes come in steps, so that the allocator and CUDA graphs meet few of them.
_SIZES_OF_A_BATCH = 32
_DOCUMENT_STEP = 16


def unpad(lengths: Lengths, device: torch.device) -> Order:
    """Put the real tokens of a padded batch into one row. The MLPs then skip the padding too."""
    if lengths.batching != "padded":
        return Order()
    step = _round_up(-(-lengths.slots // _SIZES_OF_A_BATCH), 8)
    sources = torch.full((1, max(step, _round_up(lengths.tokens, step))), -1)
    sources[0, : lengths.tokens] = real_tokens(lengths).flatten().nonzero()[:, 0]
    order = gathered(sources, lengths, device)
    for changing in (order.sources, order.padding):
        torch._dynamo.maybe_mark_dynamic(changing, 1)
    return order


def boundaries(lengths: Lengths, order: Order) -> list[int]:
    """Where documents start in the flattened batch, and where the last one ends.

    Padding forms documents of its own, none longer than `max_seqlen`, since kernels leave all else unwritten.
    """
    segments = list(lengths.segments())
    if isinstance(order, Gathered):
        segments = [(size, True) for size in lengths.documents] + [(order.sources.numel() - lengths.tokens, False)]
    sizes, longest = [], lengths.max_seqlen
    for size, _ in segments:
        sizes += [min(longest, size - start) for start in range(0, size, longest)]
    return [0, *accumulate(sizes)]


def cu_seqlens(lengths: Lengths, order: Order, device: torch.device, *, spare: bool = True) -> Tensor:
    """`boundaries` as int32 on the device; with `spare`, followed by empty documents up to a round number."""
    bounds = boundaries(lengths, order)
    changing = lengths.batching != "fixed"
    if changing and spare:
        bounds += bounds[-1:] * (-len(bounds) % _DOCUMENT_STEP)
    result = upload(torch.tensor(bounds, dtype=torch.int32), device)
    if changing:
        torch._dynamo.maybe_mark_dynamic(result, 0)
    return result


def planned(plan: Plan, lengths: Lengths, device: torch.device, *, spare: bool = True) -> Plan:
    """Give a plan its cu_seqlens, and take the padding out of another sequence's keys."""
    if (chunk := plan.pattern.chunk) and chunk < lengths.max_seqlen:
        lengths = replace(lengths, bound=chunk)  # `boundaries` cuts there, so that each chunk is a document
    plan = plan.with_documents(cu_seqlens(lengths, plan.order, device, spare=spare), lengths.max_seqlen)
    if not lengths.key_lengths:
        return plan
    # No padding here, since no query would take it: its gradients would stay unwritten.
    keys = lengths.of_keys
    order = gathered(real_tokens(keys).flatten().nonzero().T, keys, device)
    return replace(
        plan, key_order=order, cu_seqlens_k=cu_seqlens(keys, order, device, spare=False), max_seqlen_k=keys.max_seqlen
    )


class VarlenBackend(Backend):
    """Its kernel always takes cu_seqlens, and gets no padding."""

    def order(self, problem: Problem, lengths: Lengths) -> Order:
        return unpad(lengths, problem.device)

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        return planned(plan, lengths, problem.device)


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
