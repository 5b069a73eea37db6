"""Before torch 2.16, cuDNN's backward pass reads every output gradient with the strides of the first that it got."""

import pytest
import torch

from attnbench.attention import Attention, Pattern
from attnbench.attention.backends import sdpa

first_strides = []


@torch.library.custom_op("tests::read_as_the_first", mutates_args=())
def read_as_the_first(gradient: torch.Tensor) -> torch.Tensor:
    first_strides.append(gradient.stride())
    return gradient.as_strided(gradient.shape, first_strides[0]).clone(memory_format=torch.contiguous_format)


read_as_the_first.register_fake(lambda gradient: gradient.new_empty(gradient.shape))


class Forgetful(torch.autograd.Function):
    @staticmethod
    def forward(context, output):
        return output.clone()

    @staticmethod
    def backward(context, gradient):
        return read_as_the_first(gradient)


def gradients_in_two_layouts(compiler, device, dtype):
    """One loss, written so that the output's gradient has its tokens first, and then its heads."""
    attention = Attention(Pattern(causal=True), "sdpa")
    qkv = torch.randn(3, 2, 4, 128, 64, device=device, dtype=dtype, requires_grad=True)
    weights = torch.randn(2, 128, 4, 64, device=device, dtype=dtype)

    def loss(qkv, weights):
        return (attention(*qkv.transpose(2, 3)) * weights).sum()

    loss(qkv, weights)  # plans outside the graph
    function = torch.compile(loss, backend=compiler, fullgraph=True) if compiler else loss
    heads_first = weights.transpose(1, 2).contiguous().transpose(1, 2)
    return [torch.autograd.grad(function(qkv, each), qkv)[0] for each in (weights, heads_first)]


@pytest.mark.parametrize("compiler", [None, "aot_eager"])
@pytest.mark.parametrize("guarded", [True, False])
def test_a_kernel_that_keeps_the_first_layout_gets_only_one(guarded, compiler, monkeypatch):
    real = sdpa.torch_sdpa
    monkeypatch.setattr(sdpa, "torch_sdpa", lambda *qkv, **named: Forgetful.apply(real(*qkv, **named)))
    monkeypatch.setattr(sdpa, "_needs_one_layout", lambda output: guarded)
    first_strides.clear()
    assert torch.allclose(*gradients_in_two_layouts(compiler, "cpu", torch.float32), atol=1e-5) == guarded


@pytest.mark.gpu
@pytest.mark.parametrize("compiler", [None, "inductor"])
def test_the_gradients_layout_changes_nothing(compiler):
    torch.testing.assert_close(*gradients_in_two_layouts(compiler, "cuda", torch.float16), atol=1e-2, rtol=0)
