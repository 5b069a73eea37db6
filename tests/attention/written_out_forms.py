"""Attention as people write it out. Each form takes q, k and v of [2, 4, 12, 8], and a `given` with further tensors."""

import math

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

ROWS, HEADS, TOKENS, CHANNELS = 2, 4, 12, 8
softmax, dropout = nn.Softmax(-1), nn.Dropout(0.0)


class Given:
    def __init__(self, dtype=torch.float64):
        self.triangle = torch.ones(1, 1, 32, 32).tril()
        self.real = torch.arange(TOKENS) < torch.tensor([[TOKENS], [7]])
        self.bias = nn.Parameter(torch.randn(HEADS, TOKENS, TOKENS, dtype=dtype))
        self.temperature = nn.Parameter(torch.rand(HEADS, 1, 1, dtype=dtype) + 0.5)
        self.positions = nn.Parameter(torch.randn(1, HEADS, TOKENS, CHANNELS, dtype=dtype))
        self.windows = torch.zeros(2, TOKENS, TOKENS, dtype=dtype).masked_fill(
            torch.rand(2, TOKENS, TOKENS) < 0.3, -100
        )
        self.module = nn.MultiheadAttention(HEADS * CHANNELS, HEADS, dtype=dtype)
        self.trained = [self.bias, self.temperature, self.positions, *self.module.parameters()]
        self.weights = None


def scale_then_fill(q, k, v, given):
    tokens = q.size(-2)
    att = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    att = att.masked_fill(given.triangle[:, :, :tokens, :tokens] == 0, float("-inf"))
    att = dropout(F.softmax(att, dim=-1))
    return (att @ v).transpose(1, 2).contiguous().view(len(q), tokens, -1)


def fill_in_place_then_scale(q, k, v, given):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scores = torch.einsum("blhe,bshe->bhls", q, k)
    scores.masked_fill_(torch.ones(ROWS, 1, TOKENS, TOKENS, dtype=torch.bool).triu(1), -math.inf)
    given.weights = torch.softmax(0.3 * scores, dim=-1)
    return torch.einsum("bhls,bshd->blhd", given.weights, v).contiguous()


def mask_made_from_indices(q, k, v, given):
    future = torch.ones(TOKENS, TOKENS, dtype=torch.bool).triu(1)
    return (q @ k.mT).masked_fill(future, -torch.finfo(q.dtype).max).softmax(-1) @ v


def assigned_through_a_mask(q, k, v, given):
    scores = q @ k.mT
    scores[~given.real[:, None, None].expand_as(scores)] = -math.inf
    return scores.softmax(-1) @ v.to(scores)


def filled_from_a_tensor(q, k, v, given):
    scores = q @ k.mT
    lowest = torch.full([], torch.finfo(scores.dtype).min, dtype=scores.dtype).to(scores.device)
    return torch.where(given.triangle[:, :, :TOKENS, :TOKENS].bool(), scores, lowest).softmax(-1) @ v


def channels_first(q, k, v, given):
    q, k, v = (x.flatten(0, 1).mT.contiguous() for x in (q, k, v))
    weights = torch.einsum("bct,bcs->bts", q * 0.6, k * 0.6)
    weights = torch.softmax(weights.double(), dim=-1).type(weights.dtype)
    return torch.einsum("bts,bcs->bct", weights, v).view(ROWS, -1, TOKENS)


def values_times_weights(q, k, v, given):
    scores = torch.bmm(k.flatten(0, 1), q.flatten(0, 1).mT)
    scores /= 3
    return v.flatten(0, 1).mT.bmm(scores.softmax(1))


def folded_heads_with_padding(q, k, v, given):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    scores = torch.baddbmm(q.new_empty(()), q, k.mT, beta=0, alpha=0.3).view(ROWS, HEADS, TOKENS, TOKENS)
    scores = scores.masked_fill(~given.real[:, None, None], -1e9).view(-1, TOKENS)
    return torch.bmm(softmax(scores).view(-1, TOKENS, TOKENS), v)


def queries_that_see_nothing(q, k, v, given):
    both = given.real[:, None, :, None] & given.real[:, None, None]
    return torch.matmul(torch.where(both, torch.matmul(q, k.mT) + given.bias, -1e4).softmax(-1), v)


def additive_mask(q, k, v, given):
    mask = (1.0 - given.real[:, None, None].to(q.dtype)) * -10000.0
    return F.softmax(mask + q.matmul(k.mT) / 3, -1).matmul(v)


def windows_with_a_bias(q, k, v, given):
    attn = (q * 0.3) @ k.transpose(-2, -1) + given.bias.unsqueeze(0)
    attn = attn.view(ROWS // 2, 2, HEADS, TOKENS, TOKENS) + given.windows.unsqueeze(1).unsqueeze(0)
    attn = softmax(attn.view(-1, HEADS, TOKENS, TOKENS))
    return (attn @ v).transpose(1, 2).reshape(ROWS, TOKENS, -1)


def biases_in_place(q, k, v, given):
    scores = q @ k.mT * given.temperature
    scores += given.bias
    scores -= given.bias.mT * 0.5
    output = (scores - scores.amax(dim=-1, keepdim=True).detach()).softmax(-1) @ v
    output += 1
    return output


def two_products(q, k, v, given):
    scores = (q @ k.mT + (q + 1) @ given.positions.mT) / 3
    hidden = ~given.real[:, None, None]
    return scores.masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0.0) @ v


def relative_positions(q, k, v, given):
    table = given.positions[0, 0][(torch.arange(TOKENS)[:, None] - torch.arange(TOKENS)).abs()]
    return (torch.einsum("bhld,lrd->bhlr", q, table) + q @ k.mT).softmax(-1) @ v


def soft_cap(q, k, v, given):
    return (torch.tanh(q @ k.mT / 5) * 5).softmax(-1) @ v


def grouped_heads(q, k, v, given):
    scores = torch.einsum("b g h i d, b g j d -> b g h i j", q.unflatten(1, (2, 2)), k[:, :2])
    return torch.einsum("... h i j, ... j d -> ... h i d", scores.softmax(-1), v[:, :2])


def tokens_first(q, k, v, given):
    q, k, v = (x.permute(2, 0, 1, 3) for x in (q, k, v))
    return torch.einsum("ijbn,jbnd->ibnd", torch.einsum("ibnd,jbnd->ijbn", (q, k)).mul_(0.3).softmax(1), v)


def viewed_by_its_own_sizes(q, k, v, given):
    tokens = q.shape[2]
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(ROWS, HEADS, tokens, -1)
    return torch.bmm(scores.softmax(-1).view(ROWS * HEADS, tokens, -1), v.flatten(0, 1))


def _scores(q, k):
    return q @ k.mT


def _mixed(weights, v):
    return weights @ v


def in_helpers(q, k, v, given):
    return _mixed(_scores(q, k).clone().softmax(-1), v)


def in_a_closure(q, k, v, given):
    def inner():
        return (q @ k.mT).softmax(-1) @ v

    return inner()


def checkpointed(q, k, v, given):
    return checkpoint(scale_then_fill, q, k, v, given, use_reentrant=False)


def torchs_module(q, k, v, given):
    x = (q + k + v).permute(2, 0, 1, 3).flatten(2)
    output, given.weights = given.module(x, x, x, attn_mask=given.triangle[0, 0, :TOKENS, :TOKENS] == 0)
    return output


FORMS = [
    *(scale_then_fill, fill_in_place_then_scale, channels_first, values_times_weights, folded_heads_with_padding),
    *(queries_that_see_nothing, additive_mask, windows_with_a_bias, biases_in_place, two_products, relative_positions),
    *(soft_cap, grouped_heads, tokens_first, in_helpers, in_a_closure, checkpointed, torchs_module),
    *(mask_made_from_indices, assigned_through_a_mask, filled_from_a_tensor),
]
