"""Tokens a second are never set against steps a second."""

import json

import pytest

from attnbench.report.advice import recommendations, run_notes
from attnbench.report.changes import change_grid
from attnbench.report.html.page import render
from attnbench.report.side_by_side import side_by_side
from attnbench.report.table import tables
from attnbench.results import store
from attnbench.results.compare import changes
from attnbench.results.ranking import next_round, standings_of
from attnbench.results.record import Profile, Shard
from attnbench.results.shards import merged
from attnbench.results.summary import summarise
from tests.results.made_up import add_trial, planned

SCRIPT = {"script": {"command": ["python", "train.py"]}, "attention": "as_is"}
EAGER, COMPILED = (608, 3000), (992, None)  # it/s, and the tokens of a trial


def measured(rows, config=None, shard=None):
    """A row that is None is another shard's."""
    results = planned(SCRIPT | (config or {"sweep": {"env.COMPILE": list(map(str, range(len(rows))))}}))
    for cell, row in zip(results.cells, rows, strict=True):
        for scatter in (0.9999, 1, 1.0001) if row else ():
            add_trial(cell, row[0] * scatter, tokens=row[1], slots=row[1])
        cell.profile = Profile(phases_ms={"forward": 1.0})
    results.cells = [cell for cell in results.cells if cell.trials]
    results.shard = shard
    summarise(results)
    return results


def test_a_row_without_tokens_has_its_group_ranked_in_steps():
    results = measured([EAGER, COMPILED])
    eager, compiled = results.cells
    assert [(cell.unit, cell.metrics.tokens_per_s) for cell in results.cells] == [("steps", None)] * 2
    assert eager.trials[0].tokens == 3000
    assert standings_of(results)[eager.group].recommended is compiled
    assert "it is 1.6× as slow as the fastest row" in eager.findings[0].message
    (table,) = tables(results)
    assert (table.fastest, "tok/s" in table.figure_headings) == (pytest.approx(992), False)
    assert recommendations(results, [table])[table.group] == "Use as_is, env.COMPILE=1."
    assert any("compared in steps a second" in note for note in run_notes(results))
    assert "width:55.2%" in render([results])  # 608 of 992, where the longest bar has 90%


def test_the_rows_of_one_command_need_no_word_on_their_unit():
    results = measured([EAGER, COMPILED], {"compile": "inductor"})
    assert [cell.unit for cell in results.cells] == ["steps"] * 2
    assert not any("steps a second" in note for note in run_notes(results))


def test_rounds_go_on_for_rows_that_are_close_in_steps():
    results = measured([(1000, 3000), (1000, None)])
    results.cells[1].trials[0].seconds *= 1.1
    summarise(results)
    assert next_round(results.cells, 5) == results.cells


def test_a_row_that_fails_later_gives_its_group_the_tokens_back():
    results = measured([EAGER, COMPILED])
    results.cells[1].status = "wrong"
    summarise(results)
    assert results.cells[0].metrics.tokens_per_s == pytest.approx(608 * 300)


@pytest.mark.parametrize("rows", [[EAGER, COMPILED], [COMPILED, EAGER]])
def test_a_baseline_in_another_group_is_compared_in_the_unit_that_both_have(rows):
    config = {
        "script": {"command": ["python", "train.py", "{n}"]},
        "sweep": {"vars.n": ["1", "2", "3"]},
        "baseline": {"vars.n": "1"},
    }
    baseline, other, larger = measured([*rows, (304, 12000)], config).cells
    assert {baseline.unit, other.unit} == {"tokens", "steps"}
    assert other.vs_baseline.ratio == pytest.approx(rows[1][0] / rows[0][0])
    assert larger.vs_baseline.ratio == pytest.approx(2 if baseline.unit == "tokens" else 304 / 992)


def test_shards_agree_on_one_unit():
    config = {"sweep": {"attention": ["as_is", "sdpa", "naive"]}}
    first = measured([(600, 3000), (660, 9000), None], config, Shard(index=1, count=2))
    second = measured([(300, 3000), None, (450, None)], config, Shard(index=2, count=2))
    (whole,) = merged([first, second])
    (table,) = tables(whole)
    found = [(row.cell.config.attention, row.cell.unit, round(row.cell.vs_baseline.ratio, 2)) for row in table.rows]
    assert found == [("naive", "steps", 1.5), ("sdpa", "steps", 1.1), ("as_is", "steps", 1)]
    assert first.cells[1].vs_baseline.ratio == pytest.approx(3.3)


def test_two_runs_are_compared_in_the_unit_that_both_have():
    old, new = measured([EAGER]), measured([COMPILED])
    (change,) = changes(old, new, fail_slower=0.05, run_noise=0.01)
    assert (change.speed.ratio, change.regression) == (pytest.approx(992 / 608), False)
    assert change_grid([change]).rows[0][1] == "608 it/s → 992 it/s"
    assert side_by_side([old, new]).rows[0][1:] == ["608 it/s", "992 it/s"]


@pytest.mark.parametrize(("row", "unit"), [(EAGER, "tokens"), (COMPILED, "steps")])
def test_results_that_were_stored_without_a_unit_get_one(row, unit, tmp_path):
    raw = measured([row]).model_dump(mode="json")
    assert raw["cells"][0].pop("unit") == unit
    (tmp_path / "results.json").write_text(json.dumps(raw | {"schema_version": 2}), encoding="utf-8")
    assert store.load(tmp_path).cells[0].unit == unit
