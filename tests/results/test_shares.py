"""The parts of a step on a GPU, where the host's time overlaps the device's."""

import pytest

from attnbench.results.record import CodeEvent, Profile
from attnbench.results.shares import line_shares_of_a_step
from tests.results.made_up import timed


@pytest.mark.parametrize(
    ("kernels_ms", "expected"),
    [(20, {"a.py:2": 0.3, "a.py:3": 0.1}), (80, {"a.py:2": 0.15, "a.py:3": 0.05}), (101, {"a.py:2": 0, "a.py:3": 0})],
)
def test_a_line_costs_no_more_of_a_step_than_the_gpu_stands_idle(kernels_ms, expected):
    (cell,) = timed({"sdpa": 10}).cells
    cell.profile = Profile(
        phases_ms={"forward": kernels_ms},
        launches=9,
        host_syncs=[CodeEvent(where="a.py:1", reason="a copy that blocks")],
        line_shares={"a.py:1": 0.4, "a.py:2": 0.3, "a.py:3": 0.1},
    )
    assert line_shares_of_a_step(cell) == pytest.approx(expected, abs=1e-3)
