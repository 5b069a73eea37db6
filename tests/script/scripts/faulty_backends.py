"""Backends with the faults of hand-written kernels, which only some trainings meet."""

import time

import torch

from attnbench.attention import register


def formula(q, k, v, causal, scale):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


@register("slow_backward", supports={"causal"})
def slow_backward(q, k, v, plan):
    output = formula(q, k, v, plan.causal, plan.scale)
    if output.requires_grad:
        output.register_hook(lambda _: time.sleep(0.03))
    return output


@register("wrong_without_gradients", supports={"causal"})
def wrong_without_gradients(q, k, v, plan):
    return formula(q, k, v, plan.causal and q.requires_grad, plan.scale)


@register("ignores_strides", supports={"causal"})
def ignores_strides(q, k, v, plan):
    q, k, v = (x.as_strided(x.shape, torch.empty(x.shape).stride()) for x in (q, k, v))
    return formula(q, k, v, plan.causal, plan.scale)


@register("half_a_second_derivative", supports={"causal"})
def half_a_second_derivative(q, k, v, plan):
    q = q.clone()
    if q.requires_grad:
        q.register_hook(torch.Tensor.detach)
    return formula(q, k, v, plan.causal, plan.scale)
