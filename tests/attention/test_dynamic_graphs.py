"""Under `torch.compile(dynamic=True)` every size is a symbol, and so is every number that is read from an object."""

import pytest
import torch
from torch import nn

from attnbench.attention import intercept
from attnbench.attention.intercept.router import Router
from attnbench.attention.intercept.written_out.in_graphs import left_in_graphs
from attnbench.attention.registry import get_backend
from tests.attention import written_out_forms as forms
from tests.attention.test_swapped_masks import LOWEST, additive, assert_alike, formula
from tests.attention.test_written_out import FORMS_TO_COMPILE, inputs, results, searched, swapped

pytestmark = pytest.mark.slow


class Attention(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.dropout = scale, 0.0

    def forward(self, q, k, v, mask):
        scale = q.shape[-1] ** -0.5 if self.scale == "computed" else self.scale
        return nn.functional.scaled_dot_product_attention(q, k, v, mask, self.dropout, mask is None, scale=scale)


def dynamic(function):
    for _ in range(2):  # Dynamo makes no symbol of 0 or 1, and routers are numbered
        Router(get_backend("sdpa")).plan_while_tracing()
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)


@pytest.mark.parametrize("scale", [None, 8**-0.5, "computed"])
@pytest.mark.parametrize("hidden", ["no mask", None, LOWEST])
def test_sdpa_gives_the_formulas_gradients_at_each_length(scale, hidden):
    intercept.install()
    model = dynamic(Attention(scale))
    with swapped(get_backend("sdpa")):
        for length in (11, 14):
            leaves = [torch.randn(2, 3, length, 8, requires_grad=True) for _ in "qkv"]
            seen = torch.ones(2, 1, length, length, dtype=torch.bool).tril()
            mask = None if hidden == "no mask" else additive(seen.tril(-2), hidden)
            assert_alike(model(*leaves, mask), formula(*leaves, seen if mask is None else mask), leaves, 1e-5)


@pytest.mark.parametrize("form", FORMS_TO_COMPILE)
def test_written_out_attention_is_fused(form):
    qkv, given, function = inputs(), forms.Given(), dynamic(form)
    expected = results(form, qkv, given)
    searched(form, *qkv, given)
    with swapped() as backend:
        found = results(function, qkv, given)
    assert (bool(backend.problems), left_in_graphs) == (True, {})
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


def test_written_out_attention_stays_as_it_is_if_the_data_chooses_its_rows():
    def form(q, k, v):
        rows = (q[:, 0, 0, 0] < 9).nonzero()[:, 0]
        return (q[rows] @ k[rows].mT).softmax(-1) @ v[rows]

    qkv = inputs()
    expected = form(*qkv)
    searched(form, *qkv)
    with swapped(), torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        torch.testing.assert_close(torch.compile(form, backend="eager", fullgraph=True)(*qkv), expected)
    assert "depends on the data" in left_in_graphs.popitem()[1]


def test_a_new_kind_of_call_leaves_the_graphs_of_the_others_valid():
    """Or five kinds of block, each compiled by itself, would meet the recompile limit."""
    intercept.install()
    blocks = [torch.compile(Attention(1 / number), backend="eager", fullgraph=True) for number in range(2, 9)]
    qkv = torch.randn(3, 2, 3, 11, 8)
    with swapped(get_backend("sdpa")):
        for stance in ("default", "fail_on_recompile"):
            with torch.compiler.set_stance(stance):
                found = [block(*qkv, None) for block in blocks]
    torch.testing.assert_close(found, [Attention(block.scale)(*qkv, None) for block in blocks])


def test_a_graph_of_the_plans_own_width_guards_none_of_its_unused_fields():
    """Each step pays for each guard."""
    intercept.install()
    guarded = []

    def note(guards):
        guarded.append([guard.name for guard in guards])
        return [True] * len(guards)

    model = torch.compile(Attention(None), backend="eager", dynamic=False, options={"guard_filter_fn": note})
    with swapped(get_backend("sdpa")):
        for length in (11, 14):
            qkv = torch.randn(3, 2, 3, length, 8, dtype=torch.float64)
            torch.testing.assert_close(model(*qkv, None), formula(*qkv, torch.ones(length, length).tril().bool()))
    assert [any("max_seqlen_k" in name for name in names) for names in guarded] == [False, True]
