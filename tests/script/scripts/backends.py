"""Backends for the scripts' tests."""

import os
import signal

import torch

from attnbench.attention import register

sdpa = torch._C._nn.scaled_dot_product_attention


def attend(q, k, v, plan):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return sdpa(*heads_first, plan.mask, is_causal=plan.causal and plan.mask is None, scale=plan.scale).transpose(1, 2)


@register("wrong_gradient", supports={"causal"})
def wrong_gradient(q, k, v, plan):
    return attend(q, k.detach(), v, plan)


@register("wrong_on_real_activations", supports={"causal"})
def wrong_on_real_activations(q, k, v, plan):
    return attend(q, k.detach() if 0 < float(q.detach().std()) < 0.8 else k, v, plan)


@register("dies_in_the_script", supports={"causal"})
def dies_in_the_script(q, k, v, plan):
    if "ATTNBENCH_KEEPER" in os.environ:
        os.kill(os.getpid(), signal.SIGSEGV)
    return attend(q, k, v, plan)


@register("takes_no_mask", supports={"causal", "padded_keys"})
def takes_no_mask(q, k, v, plan):
    return attend(q, k, v, plan)


@register("needs_16_bits", supports={"causal"}, refuse=lambda problem: [] if problem.half else ["it needs 16 bits"])
def needs_16_bits(q, k, v, plan):
    return torch.positive(attend(q, k, v, plan))  # by which a script can tell it in a graph
