"""The oracle against the libraries that define its patterns."""

import pytest
import torch

from attnbench.attention import Buckets, Lengths, Neighborhood, Pattern
from attnbench.attention.check import oracle
from attnbench.attention.check.case import Case
from attnbench.attention.check.examples import EXAMPLES, example
from attnbench.attention.check.oracle import Kept, Oracle
from attnbench.attention.problem import Problem

NEIGHBORHOODS = [
    Neighborhood((5, 8, 11), (3, 5, 7)),
    Neighborhood((5, 8, 11), (2, 4, 6)),
    Neighborhood((7, 9, 13), (3, 4, 3), dilation=(2, 2, 4)),
    Neighborhood((7, 9, 13), (4, 5, 6), stride=(2, 3, 6)),
    Neighborhood((7, 9, 13), (3, 4, 5), dilation=(2, 1, 2), stride=(2, 4, 3), causal=(True, False, False)),
    Neighborhood((5, 8, 11), (2, 3, 4), stride=(1, 2, 3), causal=(False, True, True)),
    Neighborhood((9, 14), (4, 3), dilation=(2, 3)),
    Neighborhood((37,), (6,), dilation=(3,), stride=(4,), causal=(True,)),
]


def attend(pattern, q, k, v, bias=None):
    problem = Problem(pattern, q.shape[2], k.shape[2], q.shape[3], v.shape[3], q.dtype, q.device)
    plan = oracle.Oracle().plan(problem, Lengths.fixed(len(q), q.shape[1]))
    return plan.backend.call(q, k, v, plan.bind(bias))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("neighborhood", NEIGHBORHOODS, ids=str)
def test_neighborhoods_are_nattens(neighborhood):
    natten = pytest.importorskip("natten")
    q, k, v = torch.randn(3, 1, neighborhood.tokens, 2, 32)
    theirs = getattr(natten, f"na{len(neighborhood.grid)}d")(
        *(x.unflatten(1, neighborhood.grid) for x in (q, k, v)),
        kernel_size=neighborhood.kernel,
        dilation=neighborhood.dilation,
        stride=neighborhood.stride,
        is_causal=neighborhood.causal,
    )
    torch.testing.assert_close(attend(Pattern(neighborhood=neighborhood), q, k, v), theirs.flatten(1, -3))


@pytest.mark.parametrize(
    ("axis", "windows"),
    [
        ((5, 3, 1, 1, False), [[0, 1, 2], [0, 1, 2], [1, 2, 3], [2, 3, 4], [2, 3, 4]]),
        ((4, 2, 1, 1, False), [[0, 1], [0, 1], [1, 2], [2, 3]]),
        ((5, 2, 2, 1, False), [[0, 2], [1, 3], [0, 2], [1, 3], [2, 4]]),
        ((4, 2, 1, 2, False), [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ((4, 3, 1, 1, True), [[0], [0, 1], [0, 1, 2], [1, 2, 3]]),
    ],
)
def test_windows_worked_out_by_hand(axis, windows):
    assert [list(oracle.window_of(index, *axis)) for index in range(axis[0])] == windows


@pytest.mark.parametrize("causal", [True, False])
def test_linear_attention_is_fast_transformers(causal):
    attention = pytest.importorskip("fast_transformers.attention")
    from fast_transformers import masking

    q, k, v = (torch.randn(2, 97, 3, 16, requires_grad=True) for _ in range(3))
    module = (attention.CausalLinearAttention if causal else attention.LinearAttention)(16)
    lengths = masking.LengthMask(torch.tensor([97, 97]))
    theirs = module(q, k, v, masking.TriangularCausalMask(97) if causal else masking.FullMask(97), lengths, lengths)
    elu = torch.nn.functional.elu
    ours = attend(Pattern(score="linear", causal=causal), elu(q) + 1, elu(k) + 1, v)
    torch.testing.assert_close(ours, theirs)
    weights = torch.randn_like(ours)
    torch.testing.assert_close(*(torch.autograd.grad(x, (q, k, v), weights) for x in (ours, theirs)))


@pytest.mark.parametrize("buckets", [Buckets(), Buckets(16, 64), Buckets(64, 256), Buckets(32, 100)], ids=str)
def test_buckets_are_t5s(buckets):
    from transformers.models.t5.modeling_t5 import T5Attention

    theirs = T5Attention._relative_position_bucket(torch.arange(-600, 601), True, buckets.count, buckets.max_distance)
    assert [buckets.of(distance) for distance in range(-600, 601)] == theirs.tolist()


def test_slices_change_nothing(monkeypatch):
    inputs = [torch.randn(3, 50, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    inputs.append(torch.randn(32, 4, dtype=torch.float64, requires_grad=True))

    def results():
        output = attend(Pattern(causal=True, window=20, bias=Buckets()), *inputs)
        return output, *torch.autograd.grad(output.square().sum(), inputs)

    whole = results()
    monkeypatch.setattr(oracle, "_SCORES_IN_A_SLICE", 4 * 50 * 7)
    torch.testing.assert_close(results(), whole)


@pytest.mark.parametrize("name", EXAMPLES)
def test_small_blocks_give_what_one_block_does(name, monkeypatch):
    case = Case(Oracle(), *example(name, torch.float64, torch.device("cpu"))).without_dropout()
    inputs, lengths = case.random_inputs(), case.lengths
    kept = Kept(torch.tensor([0, 60, 140]), torch.rand(len(lengths.rows), 4, lengths.width, 3))
    whole = case.oracle(inputs, slice(None), kept=kept)
    monkeypatch.setattr(oracle, "_SCORES_IN_A_SLICE", 4 * 23 * lengths.keys)
    torch.testing.assert_close(case.oracle(inputs, slice(None), kept=kept), whole)


def test_a_long_row_of_short_documents_costs_few_blocks():
    visibility = oracle.Visibility(Pattern(causal=True), Lengths.packed([[64] * 128], 8192), torch.device("cpu"))
    blocks = visibility.blocks(slice(0, 1), 512 * 512)
    assert blocks == [(slice(start, start + 512),) * 2 for start in range(0, 8192, 512)]
