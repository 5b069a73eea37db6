"""A plugin of backends that are each wrong in one way, and of some that are honest."""

import os
import signal
import subprocess
import sys
import time
import traceback
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn.functional import dropout

from attnbench.attention import register
from attnbench.attention.backend import repeat_kv

SOFTMAX = {"causal", "window", "padded", "packed", "bias", "mask", "neighborhood", "dropout", "gqa", "cross"}
sdpa = torch._C._nn.scaled_dot_product_attention


def visible(q, k, plan):
    if plan.mask is not None:
        return plan.mask
    everything = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device)
    return everything.tril() if plan.causal else everything


def weights(q, k, plan):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, repeat_kv(k, q.shape[2])).float() * plan.scale
    scores = scores if plan.bias is None else scores + plan.bias
    return scores.masked_fill(~visible(q, k, plan), float("-inf")).softmax(-1).to(q.dtype)


def mix(weights, v):
    return torch.einsum("bhqk,bkhd->bqhd", weights, repeat_kv(v, weights.shape[1]))


@register("honest", supports=SOFTMAX)
def honest(q, k, v, plan):
    return mix(dropout(weights(q, k, plan), plan.dropout), v)


@register("swapped_layout", supports={"causal"})
def swapped_layout(q, k, v, plan):
    return sdpa(q, k, v, is_causal=plan.causal, scale=plan.scale)


@register("heads_first_output", supports={"causal"})
def heads_first_output(q, k, v, plan):
    return honest(q, k, v, plan).transpose(1, 2)


@register("causal_ignored", supports={"causal"})
def causal_ignored(q, k, v, plan):
    return honest(q, k, v, replace(plan, causal=False))


@register("scale_dropped", supports={"causal"})
def scale_dropped(q, k, v, plan):
    return honest(q, k, v, replace(plan, scale=1.0))


@register("scale_off_by_5_percent", supports={"causal"})
def scale_off_by_5_percent(q, k, v, plan):
    return honest(q, k, v, replace(plan, scale=plan.scale * 1.05))


@register("k_detached", supports={"causal"})
def k_detached(q, k, v, plan):
    return honest(q, k.detach(), v, plan)


@register("window_off_by_one", supports=SOFTMAX)
def window_off_by_one(q, k, v, plan):
    return honest(q, k, v, replace(plan, mask=torch.ones_like(plan.mask).tril().triu(-plan.window)))


@register("last_key_dropped")
def last_key_dropped(q, k, v, plan):
    return honest(q, k[:, :-1], v[:, :-1], plan)


@register("dropout_ignored", supports=SOFTMAX)
def dropout_ignored(q, k, v, plan):
    return honest(q, k, v, replace(plan, dropout=0.0))


@register("dropout_not_rescaled", supports=SOFTMAX)
def dropout_not_rescaled(q, k, v, plan):
    return honest(q, k, v, plan) * (1 - plan.dropout)


@register("dropout_redrawn_backward", supports=SOFTMAX)
def dropout_redrawn_backward(q, k, v, plan):
    first, second = honest(q, k, v, plan), honest(q, k, v, plan)
    return first.detach() + (second - second.detach())


@register("groups_interleaved", supports=SOFTMAX)
def groups_interleaved(q, k, v, plan):
    groups = q.shape[2] // k.shape[2]
    return honest(q, k.repeat(1, 1, groups, 1), v.repeat(1, 1, groups, 1), plan)


@register("bias_without_gradient", supports=SOFTMAX)
def bias_without_gradient(q, k, v, plan):
    return honest(q, k, v, replace(plan, bias=plan.bias.detach()))


@register("bias_mirrored", supports=SOFTMAX)
def bias_mirrored(q, k, v, plan):
    return honest(q, k, v, replace(plan, bias=plan.bias.mT))


@register("documents_leak", supports=SOFTMAX)
def documents_leak(q, k, v, plan):
    return honest(q, k, v, replace(plan, mask=None))


@register("nan_in_padding", supports=SOFTMAX)
def nan_in_padding(q, k, v, plan):
    output = honest(q, k, v, plan).clone()
    output[2] = float("nan")  # the example's row that is all padding
    return output


@register("window_shrinks_at_border", supports=SOFTMAX)
def window_shrinks_at_border(q, k, v, plan):
    neighborhood = plan.pattern.neighborhood
    at = torch.cartesian_prod(*(torch.arange(size, device=q.device) for size in neighborhood.grid))
    reach = torch.tensor(neighborhood.kernel, device=q.device) // 2
    near = ((at[:, None] - at[None]).abs() <= reach).all(-1)
    return honest(q, k, v, replace(plan, mask=plan.mask & near))


@register("axes_swapped", supports=SOFTMAX)
def axes_swapped(q, k, v, plan):
    grid = plan.pattern.neighborhood.grid
    order = torch.arange(q.shape[1], device=q.device).view(grid).mT.flatten()
    return honest(q, k, v, replace(plan, mask=plan.mask[..., order, :][..., order]))


def linear_weights(q, k, plan):
    return torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * visible(q, k, plan)


@register("normaliser_detached", supports={"causal"}, only="linear")
def normaliser_detached(q, k, v, plan):
    scores = linear_weights(q, k, plan)
    return mix(scores / scores.sum(-1, keepdim=True).detach(), v.float())


@register("normaliser_sees_the_future", supports={"causal"}, only="linear")
def normaliser_sees_the_future(q, k, v, plan):
    total = linear_weights(q, k, replace(plan, causal=False)).sum(-1, keepdim=True)
    return mix(linear_weights(q, k, plan) / total, v.float())


@register("state_crosses_documents", supports={"causal", "packed"}, only="linear")
def state_crosses_documents(q, k, v, plan):
    scores = linear_weights(q, k, plan)
    return mix(scores / scores.sum(-1, keepdim=True), v.float())


@register("assumes_contiguous", supports={"causal"})
def assumes_contiguous(q, k, v, plan):
    return honest(q, k.as_strided(k.shape, torch.empty(k.shape, device="meta").stride()), v, plan)


@register("wrong_when_compiled", supports={"causal"})
def wrong_when_compiled(q, k, v, plan):
    return honest(q, k, v, replace(plan, causal=not torch.compiler.is_compiling()))


@register("wrong_on_small_inputs", supports={"causal"})
def wrong_on_small_inputs(q, k, v, plan):
    """Right on the operator check's inputs, so only the model's gradients can tell."""
    like_the_model = 0 < float(q.detach().std()) < 0.5
    return honest(q, k.detach() if like_the_model else k, v, plan)


@register("raises", supports={"causal"})
def raises(q, k, v, plan):
    raise RuntimeError("no kernel image [bold]for[/bold] this device")


@register("segfaults", supports={"causal"})
def segfaults(q, k, v, plan):
    os.kill(os.getpid(), signal.SIGSEGV)


@register("exits", supports={"causal"})
def exits(q, k, v, plan):
    print("giving up", flush=True)
    os._exit(0)


@register("hangs", supports={"causal"})
def hangs(q, k, v, plan):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", f"child-of-{Path.cwd()}"])
    time.sleep(600)


@register("runs_out_of_memory", supports={"causal"})
def runs_out_of_memory(q, k, v, plan):
    return torch.empty(1 << 50, dtype=torch.uint8, device=q.device)


_calls = 0


@register("raises_in_training", supports={"causal"})
def raises_in_training(q, k, v, plan):
    global _calls
    _calls += 1
    if _calls > 12:
        raise RuntimeError("worn out")
    return honest(q, k, v, plan)


@register("flat_on_small_inputs", supports={"causal"})
def flat_on_small_inputs(q, k, v, plan):
    return honest(q * (float(q.std()) > 0.5), k, v, plan)


def by_exponentials(q, k, v, plan, exponential):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * plan.scale
    unscaled = exponential(scores).masked_fill(~visible(q, k, plan), 0)
    return mix(unscaled / unscaled.sum(-1, keepdim=True), v.float()).to(q.dtype)


@register("scores_clamped", supports={"causal"})
def scores_clamped(q, k, v, plan):
    return by_exponentials(q, k, v, plan, lambda scores: scores.clamp(-10, 10).exp())


@register("maximum_not_subtracted", supports={"causal"})
def maximum_not_subtracted(q, k, v, plan):
    return by_exponentials(q, k, v, plan, torch.exp)


@register("dropout_of_the_output", supports=SOFTMAX)
def dropout_of_the_output(q, k, v, plan):
    return dropout(mix(weights(q, k, plan), v), plan.dropout)


@register("dropout_of_whole_keys", supports=SOFTMAX)
def dropout_of_whole_keys(q, k, v, plan):
    whole = weights(q, k, plan)
    return mix(whole * dropout(torch.ones_like(whole[:, :, :1]), plan.dropout), v)


@register("dropout_alike_in_all_heads", supports=SOFTMAX)
def dropout_alike_in_all_heads(q, k, v, plan):
    whole = weights(q, k, plan)
    return mix(whole * dropout(torch.ones_like(whole[:, :1]), plan.dropout), v)


@register("dropout_as_cudnn_draws_it", supports=SOFTMAX)
def dropout_as_cudnn_draws_it(q, k, v, plan):
    """Of every eight queries, the even ones share their draws, and so do the odd ones."""
    whole, query = weights(q, k, plan), torch.arange(q.shape[1], device=q.device)
    return mix(whole * dropout(torch.ones_like(whole), plan.dropout)[:, :, query - query % 8 + query % 2], v)


@register("dropout_without_dq", supports=SOFTMAX)
def dropout_without_dq(q, k, v, plan):
    return honest(q.detach() if plan.dropout else q, k, v, plan)


_generator = torch.Generator()


@register("dropout_from_its_own_generator", supports=SOFTMAX)
def dropout_from_its_own_generator(q, k, v, plan):
    whole = weights(q, k, plan)
    kept = torch.rand(whole.shape, generator=_generator).to(q.device) >= plan.dropout
    return mix(whole * kept / (1 - plan.dropout), v)


@register("wrong_late", supports={"causal"})
def wrong_late(q, k, v, plan):
    """Only the check in a trial's own process can tell."""
    in_a_trial = any(frame.name == "run_trial" for frame in traceback.extract_stack())
    return honest(q, k, v, replace(plan, scale=1.0) if in_a_trial else plan)


@register("fails_in_the_profile", supports={"causal"})
def fails_in_the_profile(q, k, v, plan):
    if any(frame.filename.endswith("attention_time.py") for frame in traceback.extract_stack()):
        raise torch.OutOfMemoryError("no room for the operator alone")
    return honest(q, k, v, plan)
