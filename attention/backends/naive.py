"""The textbook formula, with the whole score matrix in memory."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout

from attnbench.attention.backend import Backend, Limits, Plan, repeat_kv
from attnbench.attention.layout.bias import with_alibi
from attnbench.attention.layout.masks import dense_mask, evaluated
from attnbench.attention.lengths import Lengths
from attnbench.attention.problem import Problem

_FEATURES = frozenset(
    {"causal", "window", "padded", "packed", "bias", "mask", "neighborhood", "dropout", "gqa", "cross", "padded_keys"}
    | {"linear", "softcap", "sinks", "alibi", "score_mod"}
)


class Naive(Backend):
    name = "naive"
    summary = "the formula, with the score matrix in memory"
    limits = Limits({"cpu": _FEATURES, "cuda": _FEATURES})
    kernels = ()

    def builds_dense_mask(self, problem: Problem) -> bool:
        return True

    def prepare(self, plan: Plan, problem: Problem, lengths: Lengths) -> Plan:
        return replace(plan, mask=dense_mask(problem.pattern, lengths, problem.device, problem.heads))

    def bind(self, plan: Plan, operands: dict[str, Any]) -> Plan:
        if plan.pattern.bias == "constant":
            visible = ~operands["bias"].to(plan.dtype).isneginf()
            operands = operands | {"mask": operands["mask"] & visible if "mask" in operands else visible}
        return super().bind(plan, operands)

    def call(self, q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
        heads, dtype = q.shape[2], q.dtype
        q, k, v = (x.transpose(1, 2) for x in (q, repeat_kv(k, heads), repeat_kv(v, heads)))
        if dtype == torch.float16:  # scores and sums would overflow it
            q, k, v = q.float(), k.float(), v.float()
        with torch.autocast(q.device.type, enabled=False):
            attend = _linear if plan.pattern.score == "linear" else _softmax
            return attend(q, k, v, plan).to(dtype).transpose(1, 2)


def _softmax(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    # As baddbmm, because Inductor would turn softmax(q @ kᵀ) @ v into SDPA, and this row would time that.
    scores = torch.baddbmm(q.new_zeros(()), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=plan.scale)
    scores = scores.unflatten(0, q.shape[:2])
    if plan.softcap:
        scores = plan.softcap * torch.tanh(scores / plan.softcap)
    if (bias := with_alibi(plan.bias, plan.alibi_slopes, q.shape[2])) is not None:
        scores = scores + bias.to(scores.dtype)
    mask = plan.mask
    if plan.score_mod is not None:
        indices = [torch.arange(size, device=q.device) for size in scores.shape]
        scores = evaluated(plan.score_mod, indices, scores).to(scores.dtype)
        mask = ~scores.isneginf() if mask is None else mask & ~scores.isneginf()
    if mask is not None:
        scores = torch.where(mask, scores, torch.finfo(scores.dtype).min)
    if plan.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = plan.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    weights, pattern = dropout(weights, plan.dropout), plan.pattern
    own_mask = (
        pattern.masked or pattern.bias == "constant" or pattern.mask_mod is not None or plan.score_mod is not None
    )
    if own_mask and mask is not None:
        weights = weights * mask.any(-1, keepdim=True)  # a query that sees nothing gives zeros
    return weights @ v


def _linear(q: Tensor, k: Tensor, v: Tensor, plan: Plan) -> Tensor:
    weights = q @ k.mT
    if plan.mask is not None:
        weights = weights * plan.mask
    return (weights @ v) / weights.sum(-1, keepdim=True)


BACKENDS = [Naive()]
