"""Which of a script's calls tell its tokens."""

import pytest
import torch

from attnbench.attention.intercept import sdpa_calls
from attnbench.script.tokens import TokenCount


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
