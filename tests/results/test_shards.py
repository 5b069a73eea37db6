"""Merged shards, whose cards are not equally fast."""

from itertools import permutations

import pytest

from attnbench.report.markdown import markdown
from attnbench.report.table import tables
from attnbench.results.ranking import standings
from attnbench.results.record import Shard
from attnbench.results.shards import merged
from attnbench.results.summary import summarise
from tests.results.made_up import add_trial, planned


def shard(index, **speeds):
    results = planned({"sweep": {"attention": ["base", "a", "b"]}, "measure": {"trials": 3}})
    results.cells = [cell for cell in results.cells if cell.config.attention in speeds]
    results.shard = Shard(index=index, count=2)
    for cell in results.cells:
        speed = speeds[cell.config.attention]
        for it_per_s in speed if isinstance(speed, list) else [0.9999 * speed, speed, 1.0001 * speed]:
            add_trial(cell, it_per_s)
    summarise(results)
    return results


def contenders(parts):
    (whole,) = merged(list(parts))
    (standing,) = standings(whole.cells, 3).values()
    return [cell.config.attention for cell in standing.contenders]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"base": 70, "a": 80}, {"base": 100, "b": 90}, ["a"]),
        ({"base": 70, "a": 60}, {"base": 100, "b": 90}, ["base"]),
        ({"base": 70, "a": 84}, {"base": 100, "b": 119.9}, ["a", "b"]),
        # A baseline that scatters leaves it open how its shard's cells stand against the others.
        ({"base": 70, "a": 91}, {"base": [90, 100, 111], "b": 120}, ["a", "b"]),
    ],
    ids=["the winner had the slow card", "the baseline wins", "a tie", "a scattered baseline"],
)
def test_the_winner_is_not_that_of_the_fastest_card(first, second, expected):
    for parts in permutations([shard(1, **first), shard(2, **second)]):
        assert contenders(parts) == expected


def test_the_table_goes_by_ratio_shows_the_speeds_as_timed_and_ignores_the_order_of_the_folders():
    parts = [shard(1, base=70, a=80), shard(2, base=100, b=90)]
    (table,) = tables(merged(parts)[0])
    rows = [(row.cell.config.attention, round(row.cell.metrics.it_per_s)) for row in table.rows]
    assert rows == [("a", 80), ("base", 70), ("b", 90)]
    assert markdown(merged(parts)) == markdown(merged(parts[::-1]))
    assert not any(cell.levelled_speeds for part in parts for cell in part.cells)


def test_a_shard_given_twice_is_a_run_of_its_own():
    first, second = shard(1, base=70, a=80), shard(2, base=100, b=90)
    assert [run.shard.merged for run in merged([first, first, second])] == [[1, 2], [1]]
