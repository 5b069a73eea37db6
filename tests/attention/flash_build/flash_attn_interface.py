from itertools import pairwise

import torch


def _formula(q, k, v, scale, causal, window):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5)
    behind = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
    hidden = (causal & (behind < 0)) | ((window[0] >= 0) & (behind > window[0]))
    scores = scores.masked_fill(hidden | ((window[1] >= 0) & (-behind > window[1])), -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v), scores.logsumexp(-1)


def flash_attn_func(q, k, v, softmax_scale=None, causal=False, qv=None, window_size=(-1, -1), num_splits=1):
    return _formula(q, k, v, softmax_scale, causal, window_size)


def flash_attn_varlen_func(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    seqused_q=None,
    seqused_k=None,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    output, lse = torch.full_like(q, 7), q.new_zeros(q.shape[1], len(q))  # a kernel leaves other tokens unwritten
    for (a, b), (c, d) in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        part, sums = _formula(q[None, a:b], k[None, c:d], v[None, c:d], softmax_scale, causal, window_size)
        output[a:b], lse[:, a:b] = part[0], sums[0]
    return output, lse
