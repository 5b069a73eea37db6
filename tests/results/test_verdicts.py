import math
import random

import pytest
import scipy.stats

from attnbench.report.advice import recommendations
from attnbench.report.table import tables
from attnbench.results.ranking import against_baselines, next_round, standings, standings_of
from attnbench.results.record import Profile
from attnbench.results.statistics import SharedRounds, looks, welch
from attnbench.results.summary import summarise
from tests.results.made_up import add_trial, planned, timed

RUNS = 400


def simulated_verdicts(slowdown, round_effect, scattered=None, scatter=0.01):
    """Of the ten cells beside the baseline, in each of many runs. The last one takes `slowdown` times as long."""
    generator, template = random.Random(0), planned({"sweep": {"attention": list("abcdefghijk")}})
    for _ in range(RUNS):
        cells = [cell.model_copy(update={"trials": []}) for cell in template.cells]
        effects = [generator.gauss(0, round_effect) for _ in range(5)]
        while due := next_round(cells, 5):
            for cell in due:
                noise = generator.gauss(0, scatter * (10 if cell.config.attention == scattered else 1))
                add_trial(
                    cell, 20 * math.exp(effects[len(cell.trials)] + noise) / (slowdown if cell is cells[-1] else 1)
                )
        comparisons = against_baselines(cells, 5)
        yield [comparisons[cell.id].verdict for cell in cells[1:]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise", [(0,), (0.03,), (0, "c"), (0.03, "c"), (0.03, "a"), (0, None, 0.03)], ids=lambda noise: str(noise)
)
def test_equal_cells_are_seldom_told_apart(noise, record_property):
    false = sum(bool({"faster", "slower"} & set(verdicts)) for verdicts in simulated_verdicts(1, *noise)) / RUNS
    record_property("false", false)
    assert false <= 0.05


@pytest.mark.slow
@pytest.mark.parametrize("noise", [(0,), (0.03,), (0, "c"), (0.03, "c")], ids=lambda noise: str(noise))
def test_a_slowdown_of_5_percent_is_found(noise, record_property):
    found = sum(verdicts[-1] == "slower" for verdicts in simulated_verdicts(1.05, *noise)) / RUNS
    record_property("found", found)
    assert found >= 0.9


def test_two_cells_get_scipys_paired_interval():
    ours, theirs = [10.0, 10.4, 9.7, 10.2, 11.0], [8.0, 8.9, 8.1, 8.3, 9.0]
    expected = scipy.stats.ttest_rel(*([math.log(x) for x in xs] for xs in (ours, theirs))).confidence_interval(0.96)
    estimate = SharedRounds({"ours": ours, "theirs": theirs}, 5).judge("ours", "theirs", 1)
    assert estimate.ci == pytest.approx([math.exp(x) for x in expected])


def test_a_cell_is_not_ranked_by_slow_rounds_that_its_rival_did_not_have():
    rounds = SharedRounds({"settled": [10, 10, 10], "quick": [11, 11, 11, 8, 8], "other": [11, 11, 11, 8, 8]}, 5)
    assert rounds.level("quick") - rounds.level("settled") == pytest.approx(math.log(1.1))
    assert rounds.judge("quick", "settled", 1).ratio == pytest.approx(1.1)


def test_the_interval_is_scipys():
    ours, theirs = [10.0, 10.4, 9.7, 10.2], [8.0, 8.9, 8.1]
    expected = scipy.stats.ttest_ind(*([math.log(x) for x in xs] for xs in (ours, theirs)), equal_var=False)
    assert welch(ours, theirs, 0.01).ci == pytest.approx([math.exp(x) for x in expected.confidence_interval(0.99)])


@pytest.mark.parametrize("trials", range(2, 12))
def test_the_looks_spend_five_percent(trials):
    assert sum(looks(trials).values()) == pytest.approx(0.05)


def test_each_verdict_and_the_recommendation():
    results = timed({"base": 10, "same": 10.1, "quick": 12, "close": 11.9, "slow": 9, "absent": ("missing", "pip")})
    verdicts = [cell.vs_baseline and cell.vs_baseline.verdict for cell in results.cells]
    assert verdicts == ["baseline", "tied", "faster", "faster", "slower", None]
    assert results.cells[2].vs_baseline.ratio == pytest.approx(1.2)
    assert not next_round(results.cells, 5)
    (advice,) = recommendations(results, tables(results)).values()
    assert (
        advice
        == "Use quick, eager. About as fast, as far as this run can tell: close, eager. Not measured: absent (missing)."
    )


@pytest.mark.parametrize(("rival", "due"), [([10.19, 10.2, 10.18], 0), ([10.0, 10.4, 10.17], 2)])
def test_a_small_difference_that_is_shown_needs_no_more_trials(rival, due):
    results = timed({"a": [10, 10, 10], "b": rival})
    assert results.cells[1].vs_baseline.verdict == "undecided"
    assert len(next_round(results.cells, 5)) == due


@pytest.mark.parametrize(("rival", "is_said"), [([3, 5, 8], True), ([8, 9.5, 11.5], False)])
def test_a_far_slower_row_without_a_verdict_does_not_pass_for_a_close_second(rival, is_said):
    results = timed({"steady": 10, "scattered": rival}, {"measure": {"trials": 3}})
    (advice,) = recommendations(results, tables(results)).values()
    assert advice.startswith("Use steady, eager. About as fast, as far as this run can tell: scattered, eager.")
    assert ("That includes a gap of over 10%, which more trials" in advice) == is_said


def test_a_stand_in_serves_for_a_baseline_that_failed():
    results = timed({"base": ("oom", "full"), "first": 10, "second": 20})
    assert [(c.vs_baseline.verdict, c.vs_baseline.stand_in) for c in results.cells[1:]] == [
        ("baseline", True),
        ("faster", True),
    ]


def test_a_baseline_in_another_group_is_marked_and_recommends_nothing():
    config = {"sweep": {"model.window": [None, 64]}, "baseline": {"model.window": None}}
    results = timed(lambda cell: 20 if cell.model.window else 10, config)
    assert "2.00× faster, different function" in tables(results)[1].rows[0].figures
    assert set(recommendations(results, tables(results)).values()) == {"Only sdpa, eager was measured."}


def test_one_trial_gives_no_verdict():
    results = timed({"a": [10], "b": [20]}, {"measure": {"trials": 1}})
    assert (results.cells[1].vs_baseline.verdict, results.cells[1].metrics.it_per_s_ci) == (None, None)


def test_an_interval_lies_around_its_ratio():
    estimate = SharedRounds({"a": [12, 12.01, 11.99, 9, 9], "b": [10, 10.01, 9.99, 10, 10]}, 5).judge("a", "b", 1)
    assert (estimate.verdict, estimate.ratio) == ("undecided", pytest.approx(math.prod(estimate.ci) ** 0.5))


def test_old_results_keep_their_own_method():
    results = planned({"sweep": {"attention": ["a", "b"]}})
    for cell, gain in zip(results.cells, (1, 1.05), strict=True):
        for speed in (10, 12, 11):
            add_trial(cell, gain * speed)
    results.method = "welch"
    assert len(standings_of(results)[results.cells[0].group].contenders) == 2
    results.method = "rounds"
    summarise(results)
    assert list(results.standings[results.cells[0].group].others.values()) == ["slower"]


@pytest.mark.parametrize(
    ("leader", "steady", "slow", "caveat"),
    [
        ([20, 30, 45], 29, 10, ""),
        (
            [70.7, 80.5, 70.3],
            53.3,
            48,
            " That includes a gap of over 10%, which more trials (measure.trials) could settle.",
        ),
    ],
    ids=["close behind", "below the leader's 95% interval"],
)
def test_a_steady_runner_up_rules_out_what_a_scattered_leader_cannot(leader, steady, slow, caveat):
    speeds = {"scattered": leader, "steady": steady} | dict.fromkeys("abcdefghijkl", slow)
    results = timed(speeds, {"measure": {"trials": 3}})
    assert results.cells[2].vs_baseline.verdict == "undecided"
    (advice,) = recommendations(results, tables(results)).values()
    assert advice == "Use scattered, eager. About as fast, as far as this run can tell: steady, eager." + caveat


@pytest.mark.slow
def test_the_cell_that_is_really_fastest_is_seldom_ruled_out():
    """Its lead is tiny and its trials scatter more than its rivals', which is the hardest case."""
    generator, template, lost = random.Random(0), planned({"sweep": {"attention": list("abcdefgh")}}), 0
    for _ in range(RUNS):
        cells = [cell.model_copy(update={"trials": []}) for cell in template.cells]
        while due := next_round(cells, 5):
            for cell in due:
                add_trial(cell, math.exp(generator.gauss(*((0.001, 0.1) if cell is cells[-1] else (0, 0.02)))))
        (standing,) = standings(cells, 5).values()
        lost += not any(cell is cells[-1] for cell in standing.contenders)
    assert lost / RUNS <= 0.05


@pytest.mark.parametrize(("kernel_ms", "named"), [(5.0, True), (9.0, False)])
def test_the_advice_names_a_better_kernel_that_the_host_holds_back(kernel_ms, named):
    results = timed({"leader": 100, "waits": 80})
    for cell, ms in zip(results.cells, (9.8, kernel_ms), strict=True):
        cell.profile = Profile(phases_ms={"forward": ms}, launch_ms=9.0, launches=700)
    summarise(results)
    (advice,) = recommendations(results, tables(results)).values()
    assert advice.startswith("Use leader, eager.")
    assert ("But waits, eager needs only 51% of the fastest's GPU time" in advice) == ("But" in advice) == named


def test_rows_that_were_given_up_make_the_choice_of_further_rounds_as_strict_as_the_verdict():
    outcomes = set()
    for scatter in (x / 1000 for x in range(2, 30)):
        speeds = {"as_is": [10, 10, 10], "b": [12 - 12 * scatter, 12, 12 + 12 * scatter]} | {x: [9] for x in "cdef"}
        results = timed(speeds, {"script": {"command": ["/bin/sh", "train.sh"]}})
        for cell in results.cells[2:]:
            cell.given_up = True
        outcomes.add((results.cells[1].vs_baseline.verdict, len(next_round(results.cells, 5))))
    assert outcomes == {("faster", 0), ("undecided", 2)}
