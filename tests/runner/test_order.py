"""What starts when, with stand-ins for the child processes."""

from itertools import groupby, pairwise
from types import SimpleNamespace

import pytest

from attnbench import host
from attnbench.processes.messages import AtGate, Built, Failed, Prepared, Task, Workplace
from attnbench.report.progress import Progress
from attnbench.results.record import Causes, Footprint, Trial
from attnbench.runner import preparation, rounds
from attnbench.runner.folder import RunFolder
from attnbench.runner.state import RunState
from tests.results.made_up import planned

SMALL = Footprint(working_bytes=2, waiting_bytes=1)
SAMPLES = {"seconds": 1, "step_ms": [1000], "tokens": 1, "slots": 1, "flops": None, "warmup_steps": 1, "steady": True}


class Child:
    def __init__(self, job, events, outcome, footprint):
        self.job, self.events, self.outcome, self.state = job, events, outcome, "started"
        self.footprint = footprint
        self.pipes, self.name = [], (job.config.attention, getattr(job, "round", None))
        events.append(("start", *self.name))

    def has_news(self):
        return True

    def release(self):
        self.state = {"built": "stepping", "at gate": "released"}[self.state]
        self.events.append(("release" if self.state == "released" else "step", *self.name))

    def receive(self, meanwhile=None):
        assert self.state not in ("built", "at gate")
        if self.state == "started" and self.name[1] is not None:
            self.state = "built"
            return Built()
        if self.state == "stepping":
            self.state = "at gate"
            self.events.append(("rest", *self.name))
            return AtGate(self.footprint)
        answered, self.state = self.state == "answered", "answered"
        return None if answered else self.outcome(self.job)

    def close(self):
        if self.state != "closed":
            self.events.append(("close", *self.name))
        self.state = "closed"


@pytest.fixture
def make_run(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "cores", lambda: 4)
    monkeypatch.setattr(RunState, "capacity", 4)
    monkeypatch.setattr(rounds, "room_in_memory", lambda: 100)

    def make(backends, outcome, real=None):
        run = RunState(planned({"sweep": {"attention": backends}}), RunFolder(tmp_path), Workplace("cpu"), Progress())
        events = []
        run.start = lambda job: Child(job, events, outcome, (real or {}).get(job.config.attention, SMALL))
        for cell in run.results.cells:
            cell.footprint = SMALL
        return run, events

    return make


def trial(job):
    return Trial(round=job.round, **SAMPLES)


def timed(events):
    """In order, having made sure that each had the device to itself."""
    for event, following in pairwise(events):
        assert event[0] != "release" or following == ("close", *event[1:])
    return [event[1:] for event in events if event[0] == "release"]


def test_three_rounds_start_together_and_are_timed_in_turn(make_run):
    run, events = make_run(["a", "b", "c"], trial)
    rounds.Rounds(run, None).time(run.results.cells, 3)
    kinds = [event[0] for event in events]
    assert kinds[: kinds.index("release")].count("rest") == 9
    assert [number for _, number in timed(events)] == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def card(free):
    share = rounds._SHARE_OF_FREE_MEMORY
    return SimpleNamespace(free_bytes=lambda: free / share, all=[], foreign_load=lambda: 0)


def test_first_steps_overlap_as_far_as_memory_allows(make_run, monkeypatch):
    sizes = dict.fromkeys("abc", SMALL) | {"large": Footprint(working_bytes=9, waiting_bytes=1)}
    run, events = make_run(list(sizes), trial, sizes)
    for cell in run.results.cells:
        cell.footprint = sizes[cell.config.attention]
    # All are built before any is through its steps, as when compiling takes long.
    monkeypatch.setattr(rounds, "first_with_news", lambda children: min(children, key=lambda c: c.state != "started"))
    rounds.Rounds(run, card(16.5)).time(run.results.cells, 2)
    held, overlaps = {}, []
    for kind, name, number in events:
        held[name, number] = {"step": sizes[name].working_bytes, "close": 0}.get(kind, sizes[name].waiting_bytes)
        assert sum(held.values()) <= 16
        overlaps.append(sum(size > 1 for size in held.values()))
    assert max(overlaps) >= 3  # although two of the large one would not fit
    assert len(timed(events)) == 8


def test_waves_are_few_and_of_even_size(make_run):
    run, events = make_run(list("abcdef"), trial)
    rounds.Rounds(run, card(12.5)).time(run.results.cells, 3)  # eight could wait at once
    kinds = [kind for kind, *_ in events if kind in ("start", "release")]
    assert [len(list(group)) for kind, group in groupby(kinds) if kind == "start"] == [6, 6, 6]


def test_trials_start_together_where_nvml_gives_no_free_memory(make_run):
    run, events = make_run(["a", "b"], trial)
    run.results.environment.device.memory_bytes = 100
    rounds.Rounds(run, SimpleNamespace(free_bytes=lambda: None, all=[], foreign_load=lambda: 0)).time(run.results.cells)
    assert [kind for kind, *_ in events if kind in ("start", "release")] == ["start", "start", "release", "release"]


def test_a_cell_that_must_run_alone_does_not_split_those_before_it(make_run):
    cells = make_run(list("abcdefghij"), trial)[0].results.cells
    cells[8].footprint = None
    assert rounds.next_wave(cells, 100) == cells[:8]
    assert rounds.next_wave(cells[8:], 100) == [cells[8]]


def test_a_wave_whose_footprints_were_too_low_still_starts(make_run):
    run, events = make_run(["a", "b"], trial, dict.fromkeys("ab", Footprint(working_bytes=60, waiting_bytes=50)))
    rounds.Rounds(run, card(100)).time(run.results.cells, 3)
    assert len(timed(events)) == 6


def test_a_disturbed_trial_is_repeated_before_the_cells_later_ones(make_run):
    loads = iter([90])
    gpu = SimpleNamespace(free_bytes=lambda: 1000, all=[], foreign_load=lambda: next(loads, 0))
    run, events = make_run(["a", "b"], trial)
    rounds.Rounds(run, gpu).time(run.results.cells, 3)
    disturbed = timed(events)[0][0]
    assert [number for name, number in timed(events) if name == disturbed] == [0, 0, 1, 2]
    for cell in run.results.cells:
        assert [(each.round, each.noise) for each in cell.trials] == [(0, None), (1, None), (2, None)]


def test_the_waiting_trials_of_a_failed_cell_are_not_timed(make_run):
    run, events = make_run(
        ["a", "b"], lambda job: Failed("wrong", "NaN") if job.config.attention == "a" else trial(job)
    )
    rounds.Rounds(run, None).time(run.results.cells, 3)
    assert sorted(timed(events)) == [("a", 0), ("b", 0), ("b", 1), ("b", 2)]
    assert [cell.status for cell in run.results.cells] == ["wrong", "ok"]


def test_a_library_that_tunes_itself_does_so_again_alone(make_run):
    tasks = []

    def prepared(job):
        tasks.append(job.task)
        return Prepared(check, None, [], [], [], None, SMALL, job.config.attention == "fla", {}, Causes())

    run, events = make_run(["fla", "naive"], prepared)
    check = run.results.cells[0].check
    preparation.prepare_cells(run, run.results.cells)
    assert [event[:2] for event in events[-3:]] == [("close", "naive"), ("start", "fla"), ("close", "fla")]
    assert tasks == [Task.PREPARE, Task.PREPARE, Task.TUNE_AGAIN]
