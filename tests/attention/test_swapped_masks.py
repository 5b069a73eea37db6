"""A swapped SDPA call gives the formula's outputs and gradients at every position, or it is refused."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attnbench.attention import register, registry
from attnbench.attention.backend import UnavailableError, attend
from attnbench.attention.backends.flash_common import FLASH_FEATURES
from attnbench.attention.backends.naive import Naive
from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.sdpa_calls import _route
from attnbench.attention.registry import get_backend
from tests.attention.test_mask_reading import like_flash, masks

LOWEST = torch.finfo(torch.float32).min
BACKENDS = ["sdpa", "sdpa_math", "naive", "like_flash", "careless"]


def careless(q, k, v, plan):
    """Right wherever a query sees a key, and NaN where it sees none."""
    output = attend(q, k, v, plan.state, mask=plan.mask if plan.pattern.masked else None, bias=plan.bias)
    sees = plan.mask.any(-1) if plan.pattern.masked else True if plan.bias is None else (plan.bias > -9000).any(-1)
    return output if sees is True else output / sees.transpose(1, 2)[..., None]


def register_both(patch):
    patch.setattr(registry, "_registered", {})
    register("like_flash", supports=FLASH_FEATURES)(like_flash)
    register("careless", supports={"mask", "bias"})(careless)
    for name in ("like_flash", "careless"):
        get_backend(name).prepare = lambda plan, *what: replace(plan, state=Naive().plan(*what))


def router_for(name):
    with pytest.MonkeyPatch.context() as patch:
        register_both(patch)
        return Router(get_backend(name))


def formula(q, k, v, mask, causal=False):
    scores = q.double() @ k.double().mT / q.shape[-1] ** 0.5
    if mask.dtype == torch.bool:
        mask = torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)
    if causal:
        mask = mask + torch.full(scores.shape[-2:], -torch.inf).triu(1)
    scores = scores + mask
    blind = scores.isneginf().all(-1, keepdim=True)
    return (scores.masked_fill(blind, 0).softmax(-1) * ~blind) @ v.double()


def swapped(router, q, k, v, mask, causal=False):
    return _route(router, q, k, v, mask, 0.0, causal, None, False)


def assert_alike(ours, truth, leaves, tolerance):
    gradient = torch.randn_like(truth)
    for x, y in zip(*([z, *torch.autograd.grad(z, leaves, gradient.to(z))] for z in (ours, truth)), strict=True):
        torch.testing.assert_close(x.double(), y.double(), rtol=0, atol=tolerance * (1 + float(y.detach().abs().max())))


def additive(mask, hidden):
    return mask if hidden is None else torch.zeros(mask.shape).masked_fill(~mask, hidden)


@settings(max_examples=400, deadline=None, derandomize=True)
@given(
    mask=masks(),
    hidden=st.sampled_from([None, -torch.inf, -1e4, -1e9, LOWEST]),
    size=st.sampled_from([0.1, 1, 10, 300, 1e5]),
    name=st.sampled_from(BACKENDS),
    causal=st.booleans(),
)
def test_any_mask_and_scores_of_any_size(mask, hidden, size, name, causal):
    # In float64, so that a difference is no rounding, even where the scores are huge.
    torch.manual_seed(0)
    leaves = [(torch.randn(len(mask), 2, mask.shape[2], 4).double() * x).requires_grad_() for x in (size, size, 1)]
    mask = additive(mask, hidden)
    mask = mask if hidden is None else mask.double()
    try:
        ours = swapped(router_for(name), *leaves, mask, causal)
    except UnavailableError:
        assert name == "like_flash" or (name == "careless" and causal)
        return
    assert_alike(ours, formula(*leaves, mask, causal), leaves, 1e-6 * max(1, size))


@pytest.mark.parametrize("name", ["sdpa", "naive"])
@pytest.mark.parametrize("hidden", [None, -1e4, -1e9, LOWEST])
@pytest.mark.parametrize("grouped", [False, True])
def test_padding_on_the_left_in_fp32(name, hidden, grouped):
    """torch's fused kernel has wrong gradients under the last two."""
    seen = torch.ones(16, 16, dtype=torch.bool).tril() & (torch.arange(16) >= torch.tensor([5, 0])[:, None, None, None])
    leaves = [torch.randn(2, heads, 16, 8, requires_grad=True) for heads in (4, *[2 if grouped else 4] * 2)]
    q, k, v = (x.repeat_interleave(4 // x.shape[1], 1) for x in leaves)
    mask = additive(seen, hidden)
    assert_alike(swapped(router_for(name), *leaves, mask), formula(q, k, v, mask), leaves, 1e-5)


def compiled_call(leaves, mask, backend, causal=False):
    torch.compiler.reset()
    (router := router_for("sdpa")).plan_while_tracing()
    return torch.compile(lambda: swapped(router, *leaves, mask, causal), backend=backend, fullgraph=True)()


@pytest.mark.parametrize("hidden", [None, -1e9, LOWEST])
@pytest.mark.parametrize("shape", ["square", "for each head", "one row"])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_graph_treats_blind_queries_alike(hidden, shape, grouped):
    real = torch.arange(8) >= torch.tensor([3, 0, 8])[:, None, None, None]
    seen = real if shape == "one row" else real & torch.ones(8, 8, dtype=torch.bool).tril()
    if shape == "for each head":
        seen = seen & (torch.arange(8) >= torch.arange(4)[:, None, None])
    leaves = [torch.randn(3, heads, 8, 4, requires_grad=True) for heads in (4, *[2 if grouped else 4] * 2)]
    q, k, v = (x.repeat_interleave(4 // x.shape[1], 1) for x in leaves)
    mask = additive(seen, hidden)
    assert_alike(compiled_call(leaves, mask, "aot_eager"), formula(q, k, v, mask), leaves, 1e-5)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_graph_stops_if_the_loss_reads_blind_queries_that_weigh_other_keys(backend):
    mask = additive(torch.arange(8) >= torch.tensor([3, 0])[:, None, None, None], LOWEST)
    leaves = [torch.randn(2, 2, 8, 4, requires_grad=True) for _ in "qkv"]
    for first_read in (3, 2):  # no padded position, and the last of them
        ours, truth = compiled_call(leaves, mask, backend, causal=True), formula(*leaves, mask, causal=True)
        assert_alike(ours[:, :, first_read:], truth[:, :, first_read:], leaves, 1e-5)
    compiled_call(leaves, mask, backend, causal=True).mul(torch.nan).sum().backward()  # as after an overflow in fp16
    with pytest.raises(RuntimeError, match="the loss reads padded positions"):
        compiled_call(leaves, mask, backend, causal=True).sum().backward()


def test_a_finite_mask_is_proved_for_each_call():
    router, mask = router_for("like_flash"), torch.full((1, 1, 8, 8), -1e4).triu(1)
    q, k, v = torch.randn(3, 1, 2, 8, 4)
    torch.testing.assert_close(swapped(router, q, k, v, mask), formula(q, k, v, mask).float())
    with pytest.raises(UnavailableError, match="only subtracts 10,000"):
        swapped(router, 100 * q, 100 * k, v, mask)


@pytest.mark.parametrize("name", ["sdpa", "sdpa_math", "naive"])
def test_scores_beyond_fp16s_limit(name):
    leaves = [(torch.randn(2, 2, 16, 16) * size).half().requires_grad_() for size in (300, 300, 1)]
    ours = _route(router_for(name), *leaves, None, 0.0, True, None, False)
    assert_alike(ours, formula(*leaves, torch.zeros(1), causal=True), leaves[2:], 2e-3)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mask_that_is_expanded_over_the_heads_reaches_sdpa_once(compiled):
    q, k, v = torch.randn(3, 2, 4, 16, 8, requires_grad=True)
    mask = (torch.rand(2, 1, 16, 16) > 0.3).expand(-1, 4, -1, -1)
    (router := router_for("sdpa")).plan_while_tracing()
    call = torch.compile(swapped, backend="aot_eager", fullgraph=True) if compiled else swapped
    with torch.profiler.profile(record_shapes=True) as trace:
        output = call(router, q, k, v, mask)
    masks = [
        x for event in trace.events() if "scaled_dot" in event.name for x in event.input_shapes if x[2:] == [16, 16]
    ]
    assert {x[1] for x in masks} == {1}
    assert_alike(output, formula(q, k, v, mask), [q, k, v], 1e-5)
