"""Calls that PyTorch takes keep their meaning when they go to a backend."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

from attnbench.attention.backend import UnavailableError
from attnbench.attention.compat import torch_sdpa
from attnbench.attention.intercept import flash_calls, flex_calls, natten_calls, sdpa_calls, xformers_calls
from attnbench.attention.intercept.dispatch import redirect_to
from attnbench.attention.intercept.router import Router
from attnbench.attention.registry import get_backend
from attnbench.workloads.base import AsIs

Q, K, V = torch.randn(3, 2, 8, 4, 16).transpose(2, 3)
LEFT_PADDED = torch.ones(8, 8, dtype=torch.bool).tril() & (torch.arange(8) >= 3)


def hidden_by(number):
    return torch.zeros(8, 8).masked_fill(~LEFT_PADDED, number)


CALLS = {
    "viewed": (None, lambda sdpa: sdpa(Q, K, V, is_causal=True).transpose(1, 2).view(2, 8, 64)),
    "queries of one row": (None, lambda sdpa: sdpa(Q[:1], K, V)),
    "queries of one head": (None, lambda sdpa: sdpa(Q[:, :1], K, V)),
    "queries without rows": (None, lambda sdpa: sdpa(Q[0], K, V)),
    "two dimensions": (None, lambda sdpa: sdpa(Q[0, 0], K[0, 0], V[0, 0])),
    "five dimensions": (None, lambda sdpa: sdpa(*(x.unflatten(1, (2, 2)) for x in (Q, K, V)))),
    "float64 under autocast": (torch.bfloat16, lambda sdpa: sdpa(Q.double(), K.double(), V.double())),
    "fp32's minimum in bf16": (torch.bfloat16, lambda sdpa: sdpa(Q, K, V, hidden_by(torch.finfo().min))),
    "-1e9 in fp16": (torch.float16, lambda sdpa: sdpa(Q, K, V, hidden_by(-1e9))),
}


@pytest.mark.parametrize("backend", ["sdpa", "sdpa_math", "naive"])
@pytest.mark.parametrize("name", CALLS)
def test_an_sdpa_call(name, backend):
    dtype, call = CALLS[name]
    redirect_to(Router(get_backend(backend)))
    with torch.autocast("cpu", dtype, enabled=dtype is not None):
        ours, theirs = call(sdpa_calls.scaled_dot_product_attention), call(torch_sdpa)
    rounding = {"rtol": 0, "atol": 8 * torch.finfo(ours.dtype).eps} if ours.element_size() == 2 else {}
    torch.testing.assert_close(ours, theirs, **rounding)


WITHOUT_A_PATTERN = {
    "sdpa, scale": lambda router: sdpa_calls._route(router, Q, K, V, None, 0.0, False, -0.5, False),
    "sdpa, dropout": lambda router: sdpa_calls._route(router, Q, K, V, None, 1.0, False, None, False),
    "flex": lambda router: flex_calls._route(router, Q, K, V, scale=0.0),
    "flash-attn": lambda router: flash_calls._dense(router, Q, K, V, softcap=-1.0),
    "xformers": lambda router: xformers_calls._route(router, Q, K, V, p=1.0),
    "natten": lambda router: natten_calls._route(router, Q, K, V, 3, scale=-1.0),
}


@pytest.mark.parametrize("name", WITHOUT_A_PATTERN)
def test_a_value_that_no_pattern_takes_is_unsupported_and_not_the_scripts_error(name):
    with pytest.raises(UnavailableError, match=r"since (scale|dropout|softcap) must") as refusal:
        WITHOUT_A_PATTERN[name](Router(get_backend("naive")))
    assert refusal.value.status == "unsupported"


def hashed(b, h, q_idx, kv_idx):
    return (q_idx * 1103515245 + kv_idx * 12345) % 7 < 3


def near(b, h, q_idx, kv_idx):
    return (q_idx >= kv_idx) & (q_idx - kv_idx < 70)


@pytest.mark.parametrize("mask_mod", [near, hashed])
def test_a_block_mask_of_many_blocks_reaches_a_backend_that_takes_none(mask_mod):
    (q, k, v), place = torch.randn(3, 1, 2, 600, 16), torch.arange(600)
    mask = create_block_mask(mask_mod, None, None, 600, 600, "cpu")
    output = flex_calls._route(Router(get_backend("naive")), q, k, v, block_mask=mask)
    torch.testing.assert_close(output, torch_sdpa(q, k, v, mask_mod(0, 0, place[:, None], place)))


def test_a_window_that_comes_as_a_mask_finds_its_key_in_a_mix():
    (q, k, v), place = torch.randn(3, 1, 2, 300, 16), torch.arange(300)
    router = Router(get_backend({"default": "sdpa", "window": "naive"}))  # only naive takes a score_mod
    mask = create_block_mask(near, None, None, 300, 300, "cpu")
    output = flex_calls._route(router, q, k, v, lambda score, *_: 2 * score, mask)
    torch.testing.assert_close(output, torch_sdpa(2 * q, k, v, near(0, 0, place[:, None], place)))


def test_a_block_mask_is_dense_only_for_a_backend_that_gets_it_as_a_tensor():
    def share(backend):
        router = Router(backend)
        with router.recording() as calls:
            flex_calls._route(router, Q, K, V, block_mask=create_block_mask(hashed, None, None, 8, 8, "cpu"))
        return calls[0].visible_share

    assert share(AsIs()) is None
    assert 0 < share(get_backend("naive")) < 1


@pytest.mark.parametrize("change", ["nothing", "a buffer is filled anew", "a buffer is replaced", "a number"])
def test_a_block_mask_that_is_used_again_follows_what_its_mask_mod_reads(change, monkeypatch):
    state = {"documents": torch.arange(8) // 4, "window": 6}

    def mask_mod(b, h, q_idx, kv_idx):
        return (state["documents"][q_idx] == state["documents"][kv_idx]) & (q_idx - kv_idx < state["window"])

    shapes, make = [], flex_calls.tensor_of_block_mask
    monkeypatch.setattr(flex_calls, "tensor_of_block_mask", lambda *given: shapes.append(given[1]) or make(*given))
    router, mask = Router(get_backend("naive")), create_block_mask(mask_mod, None, None, 8, 8, "cpu")
    for _ in range(2):
        q, place = Q.clone().requires_grad_(), torch.arange(8)
        layers = [flex_calls._route(router, q, K, V, block_mask=mask) for _ in range(3)]
        torch.testing.assert_close(layers[-1], torch_sdpa(Q, K, V, mask_mod(0, 0, place[:, None], place)))
        sum(layers).sum().backward()
        if change == "a buffer is filled anew":
            state["documents"].copy_(place // 2)
        elif change == "a buffer is replaced":
            state["documents"] = place // 2
        elif change == "a number":
            state["window"] = 2
    assert (shapes.count((1, 1, 1, 1)), shapes.count((2, 4, 8, 8))) == (2, 1 if change == "nothing" else 2)
