"""The Triton kernels' logic, in Triton's interpreter. On a GPU, test_backends.py runs the real thing."""

import pytest
import torch

from attnbench.attention import Buckets, Lengths, Pattern
from attnbench.attention.check import check_operator
from attnbench.attention.problem import Problem
from attnbench.attention.registry import get_backend
from tests.helpers import needs_the_interpreter

# Rows beyond a document's end overflow, and are never stored.
pytestmark = [needs_the_interpreter, pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.slow]


def check(name, pattern, lengths, heads, qk_dim, v_dim, dtype=torch.float32):
    problem = Problem(pattern, heads, heads, qk_dim, v_dim, dtype, batching=lengths.batching)
    # As a model gives them: slices of one projection.
    token = heads * (2 * qk_dim + v_dim)
    strides = tuple((lengths.width * token, token, dim, 1) for dim in (qk_dim, qk_dim, v_dim))
    return check_operator(get_backend(name), problem, lengths, strides=strides)


@pytest.mark.parametrize(
    ("buckets", "lengths", "heads", "dtype"),
    [
        (Buckets(8, 12), Lengths.fixed(1, 401), 1, torch.float32),  # far tiles, and a last one beyond the line's end
        (Buckets(), Lengths.padded([70, 0, 1], 70), 2, torch.float16),
        pytest.param(
            Buckets(8, 12), Lengths.packed([[3, 0, 150], []], 160), 1, torch.float32, marks=pytest.mark.extended
        ),
    ],
    ids=["fixed", "padded", "packed"],
)
def test_fused_bias(buckets, lengths, heads, dtype):
    assert 0 < check("fused_bias", Pattern(bias=buckets, scale=0.7), lengths, heads, 24, 24, dtype) <= 1


@pytest.mark.parametrize(
    ("lengths", "heads", "qk_dim", "dtype"),
    [
        (Lengths.fixed(1, 70), 2, 40, torch.float32),  # two programs share the features
        (Lengths.padded([40, 0, 1], 40), 1, 16, torch.float16),
        # Cut into segments.
        pytest.param(Lengths.packed([[3, 0, 520, 260]], 790), 1, 16, torch.float32, marks=pytest.mark.extended),
    ],
    ids=["fixed", "padded", "packed"],
)
def test_fused_linear(lengths, heads, qk_dim, dtype):
    assert 0 < check("fused_linear", Pattern(score="linear", causal=True), lengths, heads, qk_dim, 12, dtype) <= 1


@pytest.mark.parametrize("buckets", [Buckets(), Buckets(4, 2), Buckets(8, 12), Buckets(64, 1000)], ids=str)
def test_buckets_are_constant_from_their_reach_on_and_no_sooner(buckets):
    for side in (1, -1):
        assert len({buckets.of(side * distance) for distance in range(buckets.reach, 3000)}) == 1
    assert buckets.of(buckets.reach - 1) != buckets.of(buckets.reach)
