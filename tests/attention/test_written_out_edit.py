"""The line to write by hand gives the code's own result, or does not run until the user has supplied what it names."""

import pytest
import torch
from torch.nn import functional as F

from tests.attention.test_written_out import inputs, searched

TEMPERATURE = torch.rand(4, 1, 1, dtype=torch.float64) + 0.5
BIAS = torch.randn(12, 12, dtype=torch.float64)


def learned_temperature(q, k, v):
    return (F.normalize(q, dim=-1) @ k.mT * TEMPERATURE).softmax(-1) @ v


def negated(q, k, v):
    return (-(q @ k.mT)).softmax(-1) @ v


def two_products(q, k, v):
    return (q @ k.mT + k @ v.mT).softmax(-1) @ v


def scaled_after_the_bias(q, k, v):
    return ((q @ k.mT + BIAS) / 4).softmax(-1) @ v


def name_used_again(q, k, v):
    scores = (q * 2) @ k.mT
    q = v + 1
    return scores.softmax(-1) @ q


def product(left, right):
    return left @ right


def one_helper_for_both(q, k, v):
    return product(product(q, k.mT).softmax(-1), v)


def helper_for_the_scores(q, k, v):
    return product(q, k.mT).softmax(-1) @ v


@pytest.mark.parametrize(
    ("form", "remark", "supplied"),
    [
        (learned_temperature, "scale the queries", lambda q, k, v: {"sdpa_q": F.normalize(q, dim=-1) * TEMPERATURE}),
        (negated, "negate the queries", lambda q, k, v: {"sdpa_q": -q}),
        (two_products, "append", lambda q, k, v: {"sdpa_q": torch.cat([q, k], -1), "sdpa_k": torch.cat([k, v], -1)}),
        (scaled_after_the_bias, "times the factors that follow", lambda q, k, v: {"added": BIAS / 4}),
        (name_used_again, "for sdpa_q, pass", lambda q, k, v: {"sdpa_q": q * 2, "q": v + 1}),
        (one_helper_for_both, "and sdpa_v, pass", lambda q, k, v: {"sdpa_q": q, "sdpa_k": k, "sdpa_v": v}),
    ],
)
def test_the_edit_by_hand_needs_what_its_comment_names_and_is_then_right(form, remark, supplied):
    q, k, v = inputs()
    (edit,) = searched(form, q, k, v).edits()
    names = {"F": F, "q": q, "k": k, "v": v}
    assert remark in edit.call
    with pytest.raises(NameError, match=r"sdpa_q|added"):
        eval(edit.call, names)
    torch.testing.assert_close(eval(edit.call, names | supplied(q, k, v)), form(q, k, v))


def test_the_edit_by_hand_says_where_it_goes_if_a_helper_takes_the_first_product():
    q, k, v = inputs()
    (edit,) = searched(helper_for_the_scores, q, k, v).edits()
    assert edit.call.endswith(
        f"write it at test_written_out_edit.py:{helper_for_the_scores.__code__.co_firstlineno + 1}"
    )
    torch.testing.assert_close(eval(edit.call), helper_for_the_scores(q, k, v))


@pytest.mark.parametrize("fill", [-1e9, -torch.inf])
def test_the_edit_by_hand_says_where_sdpa_treats_a_query_without_keys_otherwise(fill):
    def form(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, fill).softmax(-1) @ v

    (edit,) = searched(form, *torch.randn(3, 2, 2, 8, 4, requires_grad=True), torch.arange(8) > 5).edits()
    assert "attn_mask=seen" in edit.call
    assert ("sees no key then gets zeros" in edit.call) == (fill == -1e9)


class Layer(torch.nn.Module):
    def forward(self, q, k, v, causal=True, rate=0.1, scale=0.5, seen=None):
        scores = torch.einsum("bqhc,bkhc->bhqk", q, k) * scale
        if causal:
            seen = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
        if seen is not None:
            scores = scores.masked_fill(~seen, -torch.inf)
        weights = torch.nn.functional.dropout(scores.softmax(-1), rate, self.training)
        return torch.einsum("bhqk,bkhc->bqhc", weights, v)


SAMPLING, DROPOUT = {"is_trained": False}, "dropout_p=0.1 if self.training else 0.0"


@pytest.mark.parametrize(
    ("calls", "arguments"),
    [
        ([SAMPLING, {}], f"is_causal=True, {DROPOUT}"),
        ([{}, SAMPLING], f"is_causal=True, {DROPOUT}"),
        ([SAMPLING | {"queries": 1, "keys": 1, "heads": 1}, {}], f"is_causal=True, {DROPOUT}"),
        ([{}, SAMPLING | {"queries": 1, "causal": False}], f"is_causal=is_causal, {DROPOUT}"),
        ([{"causal": False}, {}], f"is_causal=is_causal, {DROPOUT}"),
        ([{}, {"causal": False, "seen": torch.arange(8) < 5}], f"attn_mask=seen, {DROPOUT}"),
        ([{"rate": 0.0}, {"rate": 0.2}], "is_causal=True, dropout_p=rate"),
        ([{}, {"scale": 0.25}], f"is_causal=True, {DROPOUT}, scale=factor"),
    ],
)
def test_the_edit_by_hand_holds_for_all_calls_at_its_place(calls, arguments):
    def call(is_trained=True, queries=8, keys=8, heads=2, **settings):
        q, k, v = (torch.randn(3, tokens, heads, 4, requires_grad=True) for tokens in (queries, keys, keys))
        with torch.set_grad_enabled(is_trained):
            Layer().train(is_trained)(q, k, v, **settings)

    (edit,) = searched(lambda: [call(**each) for each in calls]).edits()
    operands = ", ".join(f"{name}.transpose(1, 2)" for name in "qkv")
    assert edit.call.split("  #")[0] == f"F.scaled_dot_product_attention({operands}, {arguments}).transpose(1, 2)"


def test_outside_a_module_the_edit_by_hand_warns_of_dropout_in_evaluation():
    def form(q, k, v):
        return torch.dropout((q @ k.mT).softmax(-1), 0.1, train=True) @ v

    (edit,) = searched(form, *inputs()).edits()
    assert edit.call.endswith("dropout_p=0.1, scale=1)  # pass no dropout in evaluation")
