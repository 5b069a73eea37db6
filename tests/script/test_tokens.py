"""Which of a script's calls tell its tokens."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from attnbench.attention.intercept import sdpa_calls
from attnbench.script.passes import PassFinder
from attnbench.script.tokens import TokenCount, has_its_heads_first


@pytest.mark.parametrize(
    ("shape", "tokens"),
    [
        ((2, 12, 160, 8), 320),
        ((2, 128, 49, 8), 98),  # as many heads as any model has
        ((2, 160, 12, 8), None),  # flash-attn's layout, which would count the heads
        ((24, 160, 8), None),  # rows and heads in one
        ((24, 1, 160, 8), None),
    ],
)
def test_tokens_are_counted_only_where_the_layout_is_clear(shape, tokens):
    count, q = TokenCount(), torch.randn(shape, requires_grad=True)
    count.add(sdpa_calls._route, (q, q, q, None, 0.0, True, None, False), {})
    count.end_pass()
    assert (count.real if count.is_right else None) == tokens


@pytest.mark.parametrize(
    ("q", "inputs", "found"),
    [
        ((8, 16, 20, 4), [(16, 20, 2)], True),
        ((16, 8, 20, 4), [(16, 20, 2)], False),
        ((8, 8, 20, 4), [(8, 20)], False),
        ((192, 3, 49, 4), [(3, 3, 56, 56)], False),  # windows
        ((5, 8, 8, 4), [(8, 5)], False),  # an input of [tokens, rows]
    ],
)
def test_heads_are_not_counted_as_rows(q, inputs, found):
    assert has_its_heads_first(q, inputs) == found


class Layer(torch.nn.Module):
    def forward(self, x, see):
        return see(x)


class Encoder(torch.nn.Module):
    def __init__(self, branches=1):
        super().__init__()
        self.first, self.last = torch.nn.ModuleList(Layer() for _ in range(branches)), Layer()

    def forward(self, x, see):
        return self.last(sum(layer(x, see) for layer in self.first), see)


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = Encoder()

    def forward(self, lengths, see):
        return [self.encoder(batch(length), see) for length in lengths]


ENCODER = Encoder()


def batch(length):
    return torch.randn(2, 2, length, 4, requires_grad=True)


@pytest.mark.parametrize(
    ("forward", "tokens"),
    [
        (lambda see: Encoder()(batch(8), see), 16),
        (lambda see: [ENCODER(batch(n), see) for n in (8, 128, 128)], 528),  # a retriever
        (lambda see: Pair()((8, 16), see), 48),  # both passes inside one `forward`
        (lambda see: Encoder(branches=2)(batch(8), see), 16),  # two branches see the same tokens
        (lambda see: [see(batch(8)), see(batch(8))], None),  # without modules, either could be so
    ],
)
def test_forward_passes_that_share_a_backward_pass_all_count(forward, tokens):
    finder = PassFinder()

    def find(x):
        finder.add([x], output := x.sin())
        return output

    def count(x):
        counted.add(sdpa_calls._route, (x, x, x, None, 0.0, True, None, False), {})
        return x.sin()

    forward(find)
    counted = TokenCount(*finder.summary())
    forward(count)
    counted.end_pass()
    assert (counted.real if counted.is_right else None) == tokens


def test_counting_shows_no_operator_to_selective_checkpointing():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            raise AssertionError(function)

    count, q, mask = TokenCount(), torch.randn(2, 2, 8, 4, requires_grad=True), torch.ones(2, 1, 8, 8) > 0
    with Refusing():
        count.add(sdpa_calls._route, (q, q, q, mask, 0.0, False, None, False), {})
    count.end_pass()
    assert count.real == 16
