"""Real rankings of a script whose steps differ, with sleeps as the truth. REAL_RUNS=3 repeats those with verdicts."""

import os
import sys

import pytest

from attnbench.report.advice import first_answer_note, run_notes
from attnbench.results.ranking import standings_of
from tests.helpers import by_backend
from tests.script.helpers import SCRIPTS, rank

pytestmark = pytest.mark.slow


def ranked(habits, backends, **measure):
    command = [sys.executable, str(SCRIPTS / "uneven.py"), *habits.split()]
    return rank(command, f"attention={backends}", f"plugins={SCRIPTS / 'sleeping_backends.py'}", **measure)


def test_rows_get_whole_cycles_of_the_same_sizes_and_pay_no_first_use():
    results = ranked("buckets first_uses sampling", "plans_once", min_steps=8)
    own, planning = (cell.trials[0] for cell in results.cells)
    assert (own.tokens, own.cycle, len(own.step_ms) % 4) == (planning.tokens, 4, 0)
    for trial in (own, planning):
        slept = (trial.tokens + 100 * len(trial.step_ms) / 4) / 500
        assert slept < trial.seconds < 1.25 * slept  # with their first uses, they would take twice as long
    assert planning.shape_cost_ms > 80
    assert "shape_cost" in [finding.kind for finding in by_backend(results)["plans_once"].findings]
    (standing,) = standings_of(results).values()
    assert standing.recommended.config.attention == "as_is"  # one trial recommends no change
    assert "Each step so far had a new shape" in first_answer_note(*results.first_answers.values())


@pytest.mark.parametrize(
    ("habits", "change"),
    [
        ("written_out", "attention=sdpa"),
        ("teacher", "compile=aot_eager"),
        pytest.param("written_out copy", "attention=sdpa", marks=pytest.mark.extended),
        pytest.param("compile", "compile=eager", marks=pytest.mark.extended),
    ],
)
def test_sampling_counts_in_all_rows_although_only_some_show_their_attention(habits, change):
    cells = rank([sys.executable, str(SCRIPTS / "rollouts.py"), *habits.split()], change, min_steps=8).cells
    assert [(cell.status, cell.trials[0].cycle, cell.trials[0].left_out_ms) for cell in cells] == [("ok", 4, [])] * 2
    assert all(40 < cell.metrics.step_ms < 60 for cell in cells)


@pytest.mark.extended
def test_the_first_answer_leaves_out_the_steps_that_pay_for_a_new_shape():
    (answer,) = ranked("one_repeats first_uses", "as_is").first_answers.values()
    assert (answer.new_shapes, 40 < answer.step_ms < 80) == (False, True)


def test_the_profile_is_of_a_step_like_the_timed_ones():
    (as_is,) = ranked("mostly_new first_uses", "as_is", min_steps=2).cells
    assert 50 < as_is.metrics.step_ms < 80
    assert 50 < as_is.profile.total_ms < 80


def test_a_cuda_graph_for_each_shape_is_named_and_its_recording_is_not_timed():
    (as_is,) = ranked("lengths graphs", "as_is", min_steps=8).cells
    assert max(as_is.trials[0].step_ms) < 200
    (said,) = [finding.message for finding in as_is.findings if finding.kind == "graphs_per_shape"]
    assert "a CUDA graph is recorded for each shape" in said


@pytest.mark.extended
def test_a_training_of_ten_steps_gets_an_answer():
    results = ranked("short", "equal")
    assert [(cell.status, len(cell.trials[0].step_ms)) for cell in results.cells] == [("ok", 4)] * 2
    assert all(50 < cell.metrics.step_ms < 75 for cell in results.cells)
    assert "the training is too short" in " ".join(run_notes(results))


@pytest.mark.extended
@pytest.mark.parametrize("run", range(int(os.environ.get("REAL_RUNS", "1"))))
@pytest.mark.parametrize("habits", ["lengths", "sampling", "lengths first_uses", "sorted"])
def test_an_equal_row_is_not_told_apart_and_a_tenth_is(habits, run):
    cells = by_backend(ranked(habits, "equal,slower", trials=3, seconds=0.5, min_steps=8))
    assert cells["equal"].vs_baseline.verdict in ("tied", "undecided")
    assert cells["equal"].vs_baseline.ratio == pytest.approx(1, abs=0.02)
    assert cells["slower"].vs_baseline.verdict == "slower"
    assert cells["slower"].vs_baseline.ratio == pytest.approx(1 / 1.1, abs=0.02)
