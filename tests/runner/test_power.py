"""Energy and clocks, from a card whose counter moves in steps."""

import pytest

from attnbench.results.summary import summarise
from attnbench.runner.power import PowerWatch, _Reading
from tests.results.made_up import timed


def measured(counter, limits=frozenset({"power cap"}), **options):
    """Windows of a second, in which the card takes 600 W. It idles at 100 before and after."""
    results, watch = timed({"cell": 10}), PowerWatch(["card"])
    for tick in range(40):
        at = 9.03 + tick / 10
        joules = 100 * at + 500 * min(max(at - 10, 0), 1.0002)
        watch._readings["card"].append(_Reading(at, counter(joules), 1800, set(limits)))
    for trial in results.cells[0].trials:
        trial.began = 10.0
        watch.add_to(trial, **options)
    summarise(results)
    return results.cells[0]


def test_joules_a_token_are_those_of_the_window():
    cell = measured(lambda joules: round(1000 * joules))
    assert cell.metrics.watts == pytest.approx(600, rel=1e-3)
    assert cell.metrics.joules_per_token == pytest.approx(600 / (10 * 8 * 1024), rel=1e-3)
    assert (cell.metrics.sm_mhz, cell.metrics.limited_by, cell.findings) == (1800, ["power cap"], [])


def test_a_card_that_does_not_tell_leaves_them_blank_and_a_power_brake_is_noise():
    cell = measured(lambda joules: None, {"power brake"})
    assert (cell.metrics.watts, cell.metrics.joules_per_token) == (None, None)
    assert "power brake" in cell.findings[0].message


def test_a_window_that_began_with_other_steps_than_those_that_count_has_no_watts():
    cell = measured(lambda joules: round(1000 * joules), with_watts=False)
    assert (cell.metrics.watts, cell.metrics.joules_per_token, cell.trials[0].power.sm_mhz) == (None, None, 1800)
