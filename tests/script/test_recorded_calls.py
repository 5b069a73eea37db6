"""From a script's recorded calls to those that are checked and timed."""

import pytest

from attnbench.attention import Lengths, Neighborhood, Pattern
from attnbench.attention.problem import Call, Problem
from attnbench.attention.registry import get_backend
from attnbench.verify.calls import as_the_kernel_gets_it


@pytest.mark.parametrize(("name", "keeps_them"), [("naive", True), ("flex", False)])
def test_tokens_that_are_put_into_tiles_lose_the_scripts_strides(name, keeps_them):
    problem = Problem(Pattern(neighborhood=Neighborhood((20, 20), (5, 5))), 2, 2, 16, 16)
    call = Call(problem, Lengths.fixed(2, 400), strides=((38400, 96, 16, 1),) * 3)
    assert bool(as_the_kernel_gets_it(call, get_backend(name)).strides) == keeps_them
