"""The time that a script loses outside attention is found, with its line and its cost."""

import sys

import pytest

from attnbench.report.advice import first_answer_note, run_notes
from attnbench.results import store
from attnbench.results.rest_of_the_step import FINDERS
from attnbench.results.shares import other_work_share
from attnbench.script.same_work import SameWork
from attnbench.script.timed_steps import Row, Step
from tests.helpers import ROOT
from tests.results.made_up import timed
from tests.script.helpers import SCRIPTS, rank

FILE = SCRIPTS / "wasteful.py"
extended = pytest.mark.extended


def line(comment):
    lines = FILE.read_text().splitlines()
    return f"wasteful.py:{next(n for n, text in enumerate(lines, 1) if text.endswith(f'# {comment}'))}"


def ranked(*faults):
    results = rank([sys.executable, str(FILE), *faults], "attention=as_is", "measure.seconds=0.3")
    found = [finding for finding in results.cells[0].findings if finding.kind in FINDERS]
    return results, sorted(found, key=lambda finding: -finding.cost)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ("loop", "python_loop", f"{line('loop')} runs 2,000 times a step"),
        pytest.param("labels", "ignored_labels", f"{line('labels')} ignores 88% of its labels", marks=extended),
        pytest.param("anomaly", "anomaly_detection", "take out set_detect_anomaly", marks=extended),
        pytest.param("collects", "host_work", line("collects"), marks=extended),
        pytest.param("loader", "input_bound", f"1 worker. Most of its work is at {line('loader')}", marks=extended),
        pytest.param("restarts", "input_bound", "epoch of 10 batches. Give the DataLoader persistent", marks=extended),
        ("forks", "input_bound", "epoch of 10 batches. Give the DataLoader persistent"),
    ],
)
def test_the_costliest_finding_is_the_planted_one(fault, kind, words):
    _, (first, *_) = ranked(fault)
    assert (first.kind, words in first.message) == (kind, True), first.message


@pytest.mark.slow
def test_work_at_an_epochs_end_is_no_share_of_a_step_and_heads_are_no_rows():
    (cell,) = ranked("plots", "heads first")[0].cells
    assert max(cell.profile.line_shares, key=cell.profile.line_shares.get) == line("each step")
    assert line("plots") not in cell.profile.line_shares
    assert cell.trials[0].tokens is None


@pytest.mark.slow
def test_looking_at_the_labels_takes_none_of_the_graphs_that_a_compiled_loss_may_have():
    (cell,) = ranked("compiled loss")[0].cells
    assert (cell.status, cell.reason, bool(cell.profile.module_shares)) == ("ok", None, True)


@pytest.mark.slow
@extended
def test_a_sound_script_has_none_of_them():
    results, found = ranked()
    assert not {finding.kind for finding in found} - {"input_bound"}  # its steps are so short that loading counts
    assert not next(iter(results.first_answers.values())).held_up


@pytest.mark.slow
@extended
def test_a_first_answer_that_the_watch_on_files_has_slowed_is_only_a_bound():
    (answer,) = ranked("files")[0].first_answers.values()
    assert first_answer_note(answer).startswith("A step takes under")


@pytest.mark.parametrize("steps", [60, 99, 160])
def test_evaluation_is_weighed_by_how_often_it_comes_and_not_by_the_windows_that_it_falls_into(steps):
    history = [Step(n, 1010.0, other_events=1) if n % 50 == 1 else Step(n, 10.0) for n in range(1, steps + 1)]
    rows = [Row(history[1:30], history[10:30], 20), Row(history[30:], history[-5:], 5)]
    assert SameWork(history, rows, 3, 0.01).recurring_work() == (1000, 50)


def test_a_start_that_ended_before_the_first_evaluation_does_not_lower_its_share():
    trials = timed({"cell": 100}).cells[0].trials
    trials[0].left_out_share, trials[0].left_out_every = 0.6, 50
    assert other_work_share(trials) == 0.6


def test_the_note_on_evaluation_spans_the_rows_whose_starts_got_to_one():
    results = store.load(ROOT / "docs/stored/mingpt_defaults.json")
    for cell, share in zip(results.cells, [0.2, 0.45, 0.3] + [0] * len(results.cells), strict=False):
        for trial in cell.trials:
            trial.left_out_share, trial.left_out_every, trial.left_out_ms = share, 500 if share else None, []
    results.cells[2].trials[0].left_out_ms = [3000.0]
    assert any(note.endswith("about 20% to 45% of a row's time.") for note in run_notes(results))
