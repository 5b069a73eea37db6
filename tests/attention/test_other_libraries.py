"""Calls to FlexAttention and NATTEN reach a backend, and give what the library would."""

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from attnbench.attention import intercept
from attnbench.attention.backend import UnavailableError
from attnbench.attention.bypass import unredirected
from attnbench.attention.intercept import natten_calls
from attnbench.attention.intercept.dispatch import redirect_to
from attnbench.attention.intercept.router import Router
from attnbench.attention.registry import get_backend
from tests.helpers import installed, usual_dtype

TOKENS = 200


def mods(device):
    documents = torch.tensor([0] * 70 + [1] * 130, device=device)
    slopes = torch.tensor([0.5, 0.02], device=device)
    return {
        "documents": (lambda b, h, q, k: (documents[q] == documents[k]) & (k <= q), None),
        "stripes for each head": (lambda b, h, q, k: (q - k) % (2 + h) == 0, None),
        "slopes": (lambda b, h, q, k: k <= q, lambda score, b, h, q, k: score + slopes[h] * (k - q)),
        "a cap alone": (None, lambda score, b, h, q, k: 2 * torch.tanh(score / 2)),
    }


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", mods("cpu"))
def test_flex_attention(name, compiled, device):
    intercept.install()
    mask_mod, score_mod = mods(device)[name]
    block_mask = mask_mod and flex.create_block_mask(mask_mod, None, 2, TOKENS, TOKENS, device)
    q, k, v = torch.randn(3, 2, 2, TOKENS, 64, device=device, dtype=usual_dtype(device))
    expected = unredirected(flex.flex_attention)(q.float(), k.float(), v.float(), score_mod, block_mask)
    router = Router(installed("flex" if device.type == "cuda" else "naive", device), compiled=compiled)
    router.plan_while_tracing()
    redirect_to(router)

    def model(q, k, v):
        return flex.flex_attention(q, k, v, score_mod=score_mod, block_mask=block_mask)

    backend = "inductor" if device.type == "cuda" else "aot_eager"
    output = (torch.compile(model, backend=backend, fullgraph=True) if compiled else model)(q, k, v)
    assert router.calls_planned()
    torch.testing.assert_close(output.float(), expected, atol=1e-5 if device.type == "cpu" else 2e-2, rtol=0)


def test_a_block_mask_that_only_says_documents_reaches_a_backend_without_masks():
    intercept.install()
    documents = torch.arange(TOKENS) // 70
    block_mask = flex.create_block_mask(lambda b, h, q, k: documents[q] == documents[k], 1, 1, TOKENS, TOKENS, "cpu")
    q, k, v = torch.randn(3, 1, 2, TOKENS, 16)
    expected = unredirected(flex.flex_attention)(q, k, v, block_mask=block_mask)
    redirect_to(Router(get_backend("nested")))
    torch.testing.assert_close(flex.flex_attention(q, k, v, block_mask=block_mask), expected)
    with pytest.raises(UnavailableError, match="score_mod"):
        flex.flex_attention(q, k, v, lambda score, *_: score * 2)


def test_natten_arguments_on_unequal_axes():
    q, k, v = torch.randn(3, 1, 4, 7, 2, 16)
    output = natten_calls._route(Router(get_backend("sdpa")), q, k, v, 3, dilation=(1, 2), is_causal=(True, False))
    keys, values = (x[0, 1:4, 1:6:2].flatten(0, 1) for x in (k, v))
    weights = (torch.einsum("hd,khd->hk", q[0, 3, 1], keys) / 4).softmax(-1)
    torch.testing.assert_close(output[0, 3, 1], torch.einsum("hk,khd->hd", weights, values))
    with pytest.raises(UnavailableError, match="additional_keys"):
        natten_calls.ROUTES["na2d"](Router(get_backend("sdpa")), q, k, v, 3, additional_keys=k)


@pytest.mark.gpu
def test_natten_itself():
    device = torch.device("cuda", 0)
    installed("natten", device)
    intercept.install()
    import natten

    q, k, v = torch.randn(3, 2, 9, 14, 2, 64, device=device, dtype=torch.bfloat16)
    expected = natten.na2d(q, k, v, kernel_size=(3, 5), dilation=(2, 1))
    redirect_to(router := Router(get_backend("flex")))
    torch.testing.assert_close(natten.na2d(q, k, v, kernel_size=(3, 5), dilation=(2, 1)), expected, atol=2e-2, rtol=0)
    assert router.calls_planned()
