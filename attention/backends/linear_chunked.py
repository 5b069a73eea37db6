"""Linear attention in plain PyTorch: quadratic inside a chunk, and by running sums between chunks."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnbench.attention.backend import Backend, Limits, Plan
from attnbench.attention.layout.masks import dense_mask, segment_ids
from attnbench.attention.layout.order import upload
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

CHUNK = 128


class LinearChunked(Backend):
    name = "linear_chunked"
    summary = f"linear attention in chunks of {CHUNK} tokens, in plain PyTorch"
    limits = Limits(dict.fromkeys(("cpu", "cuda"), frozenset({"linear", "causal", "padded", "packed"})), only="linear")
    kernels = ()

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        if lengths.batching == "packed":
            documents = pad(segment_ids(lengths), (0, -lengths.width % CHUNK), value=-1)
            return replace(plan, state=upload(documents.view(len(documents), 1, -1, CHUNK), problem.device))
        if problem.needs_mask:
            return replace(plan, mask=dense_mask(problem.pattern, lengths, problem.device, problem.heads))
        return plan

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        dtype, tokens = v.dtype, v.shape[1]
        # The sums overflow fp16.
        q, k, v = (x.transpose(1, 2).to(torch.float32 if dtype == torch.float16 else dtype) for x in (q, k, v))
        with torch.autocast(q.device.type, enabled=False):
            if plan.causal or plan.state is not None:
                chunked = (pad(x, (0, 0, 0, -tokens % CHUNK)).contiguous().unflatten(2, (-1, CHUNK)) for x in (q, k, v))
                total, weight = (x.flatten(2, 3)[:, :, :tokens] for x in _in_chunks(plan, *chunked))
            else:
                k = k if plan.mask is None else k * plan.mask.mT
                total, weight = _read(q, k.mT @ v, k.sum(-2, keepdim=True, dtype=torch.float32))
            return (total / weight).to(dtype).transpose(1, 2)


def _read(q: Tensor, state: Tensor, key_sum: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted sum of the values that `state` holds, and the sum of the weights."""
    return q @ state.to(q.dtype), (q * key_sum.to(q.dtype)).sum(-1, keepdim=True, dtype=torch.float32)


def _in_chunks(plan: Plan, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Each is [batch, heads, chunks, CHUNK, channels]."""
    documents = plan.state
    scores = (q @ k.mT).tril() if plan.causal else q @ k.mT
    if documents is None:
        others = [_read(q, _sum_before(k.mT @ v), _sum_before(k.sum(-2, keepdim=True, dtype=torch.float32)))]
    else:
        scores = scores * (documents[..., :, None] == documents[..., None, :])
        others = [_across(q, k, v, documents, later=later) for later in ([False] if plan.causal else [False, True])]
    total, weight = scores @ v, scores.sum(-1, keepdim=True, dtype=torch.float32)
    for other_total, other_weight in others:
        total, weight = total + other_total, weight + other_weight
    return total, weight


def _sum_before(x: Tensor) -> Tensor:
    return pad(x[:, :, :-1], (0, 0, 0, 0, 1, 0)).cumsum(2, dtype=torch.float32)


def _across(q: Tensor, k: Tensor, v: Tensor, documents: Tensor, *, later: bool) -> tuple[Tensor, Tensor]:
    """What queries get from the earlier (or later) chunks. Only the documents at a chunk's ends reach beyond it."""
    query_end, key_end = (documents[..., -1], documents[..., 0]) if later else (documents[..., 0], documents[..., -1])
    joined = (query_end[..., :, None] == key_end[..., None, :]).to(q.dtype)
    joined = joined.triu(1) if later else joined.tril(-1)
    k = k * (documents == key_end[..., None])[..., None]
    state, key_sum = ((joined @ x.flatten(3)).view(x.shape) for x in (k.mT @ v, k.sum(-2, keepdim=True)))
    return _read(q * (documents == query_end[..., None])[..., None], state, key_sum)


BACKENDS = [LinearChunked()]
