"""From a script's recorded calls to those that are checked and timed."""

import pytest

from attnbench.attention import Lengths, Neighborhood, Pattern
from attnbench.attention.problem import Call, Problem
from attnbench.attention.registry import get_backend
from attnbench.script.check import _call_to_write
from attnbench.verify.calls import as_the_kernel_gets_it


@pytest.mark.parametrize(("name", "keeps_them"), [("naive", True), ("flex", False)])
def test_tokens_that_are_put_into_tiles_lose_the_scripts_strides(name, keeps_them):
    problem = Problem(Pattern(neighborhood=Neighborhood((20, 20), (5, 5))), 2, 2, 16, 16)
    call = Call(problem, Lengths.fixed(2, 400), strides=((38400, 96, 16, 1),) * 3)
    assert bool(as_the_kernel_gets_it(call, get_backend(name)).strides) == keeps_them


@pytest.mark.parametrize(
    ("other", "dropout", "remark"),
    [
        (Pattern(causal=True), 0.0, "head_dim]"),
        (Pattern(causal=True, dropout=0.1), 0.1, "pass no dropout in evaluation"),
        (Pattern(), 0.0, "its others need other arguments"),
    ],
)
def test_the_line_by_hand_says_which_calls_it_does_not_cover(other, dropout, remark):
    counts = ((other, 8, 1), (Pattern(causal=True, dropout=dropout), 16, 2))
    calls = [Call(Problem(pattern, 2, 2, 16, 16), Lengths.fixed(2, tokens), count=n) for pattern, tokens, n in counts]
    code, comment = _call_to_write(get_backend("sdpa"), calls).split("  # ")
    assert ("is_causal=True" in code, comment.endswith(remark)) == (True, True)
