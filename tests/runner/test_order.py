"""What starts when, with stand-ins for the child processes."""

import time
from itertools import groupby, pairwise
from types import SimpleNamespace

import pytest

from attnbench import host
from attnbench.processes.messages import AtGate, Built, Failed, Prepared, Task, Timed, Workplace
from attnbench.results.record import Causes, Footprint, Trial
from attnbench.runner import preparation, schedule, waves
from attnbench.runner.folder import RunFolder
from attnbench.runner.launcher import Launcher, ModelLauncher, Needs
from attnbench.runner.state import RunState
from tests.helpers import Unwatched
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
    monkeypatch.setattr(host, "available_bytes", lambda: 1 << 40)
    monkeypatch.setattr(schedule, "_REST_SECONDS", 0)

    def make(backends, outcome, real=None):
        run = RunState(planned({"sweep": {"attention": backends}}), RunFolder(tmp_path), Workplace("cpu"), Unwatched())
        events = []
        run.start = lambda job: Child(job, events, outcome, (real or {}).get(job.config.attention, SMALL))
        for cell in run.results.cells:
            cell.footprint = SMALL
        return run, events

    return make


def trial(job):
    return Timed(Trial(round=job.round, **SAMPLES))


def scheduler(run, gpus):
    return schedule.Scheduler(
        run, {cell.id: ModelLauncher(run, cell, []) for cell in run.results.cells}, [gpus] if gpus else []
    )


def timed(events):
    """In order, having made sure that each had the device to itself."""
    for event, following in pairwise(events):
        assert event[0] != "release" or following == ("close", *event[1:])
    return [event[1:] for event in events if event[0] == "release"]


def test_three_rounds_start_together_and_are_timed_in_turn(make_run):
    run, events = make_run(["a", "b", "c"], trial)
    scheduler(run, None).time(run.results.cells, 3)
    kinds = [event[0] for event in events]
    assert kinds[: kinds.index("release")].count("rest") == 9
    assert [number for _, number in timed(events)] == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def card(free):
    share = schedule._SHARE_OF_FREE_MEMORY
    return SimpleNamespace(free_bytes=lambda: free / share, foreign_load=lambda: 0)


def test_first_steps_overlap_as_far_as_memory_allows(make_run, monkeypatch):
    sizes = dict.fromkeys("abc", SMALL) | {"large": Footprint(working_bytes=9, waiting_bytes=1)}
    run, events = make_run(list(sizes), trial, sizes)
    for cell in run.results.cells:
        cell.footprint = sizes[cell.config.attention]
    # All are built before any is through its steps, as when compiling takes long.
    monkeypatch.setattr(waves, "first_with_news", lambda children: min(children, key=lambda c: c.state != "started"))
    scheduler(run, card(16.5)).time(run.results.cells, 2)
    held, overlaps = {}, []
    for kind, name, number in events:
        held[name, number] = {"step": sizes[name].working_bytes, "close": 0}.get(kind, sizes[name].waiting_bytes)
        assert sum(held.values()) <= 16
        overlaps.append(sum(size > 1 for size in held.values()))
    assert max(overlaps) >= 3  # although two of the large one would not fit
    assert len(timed(events)) == 8


def test_waves_are_few_and_of_even_size(make_run):
    run, events = make_run(list("abcdef"), trial)
    scheduler(run, card(12.5)).time(run.results.cells, 3)  # eight could wait at once
    kinds = [kind for kind, *_ in events if kind in ("start", "release")]
    assert [len(list(group)) for kind, group in groupby(kinds) if kind == "start"] == [6, 6, 6]


def test_trials_start_together_where_nvml_gives_no_free_memory(make_run):
    run, events = make_run(["a", "b"], trial)
    run.results.environment.device.memory_bytes = 100
    scheduler(run, SimpleNamespace(free_bytes=lambda: None, foreign_load=lambda: 0)).time(run.results.cells)
    assert [kind for kind, *_ in events if kind in ("start", "release")] == ["start", "start", "release", "release"]


def test_a_cell_that_must_run_alone_does_not_split_those_before_it(make_run):
    needs = [*[Needs(SMALL, 1, 0.1)] * 8, None, Needs(SMALL, 1, 0.1)]
    assert (waves.first_wave(needs, 100), waves.first_wave(needs[8:], 100)) == (8, 1)


def test_a_wave_whose_footprints_were_too_low_still_starts(make_run):
    run, events = make_run(["a", "b"], trial, dict.fromkeys("ab", Footprint(working_bytes=60, waiting_bytes=50)))
    scheduler(run, card(100)).time(run.results.cells, 3)
    assert len(timed(events)) == 6


def test_a_disturbed_trial_is_repeated_before_the_cells_later_ones(make_run):
    loads = iter([90])
    gpu = SimpleNamespace(free_bytes=lambda: 1000, foreign_load=lambda: next(loads, 0))
    run, events = make_run(["a", "b"], trial)
    scheduler(run, gpu).time(run.results.cells, 3)
    disturbed = timed(events)[0][0]
    assert [number for name, number in timed(events) if name == disturbed] == [0, 0, 1, 2]
    for cell in run.results.cells:
        assert [(each.round, each.noise) for each in cell.trials] == [(0, None), (1, None), (2, None)]


def test_the_waiting_trials_of_a_failed_cell_are_not_timed(make_run):
    run, events = make_run(
        ["a", "b"], lambda job: Failed("wrong", "NaN") if job.config.attention == "a" else trial(job)
    )
    scheduler(run, None).time(run.results.cells, 3)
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


class Script(Launcher):
    """Its launches make all turns in one process. `fails` says whether a turn fails after these others."""

    most_turns = 3

    def __init__(self, fails=lambda name, before: False):
        self.fails, self.launches, self.releases = fails, [], []

    def needs(self):
        return None

    def start(self, turns, place, wave):
        self.launches.append([turn.config.attention for turn in turns])
        events = self._events(turns)
        release = lambda: self.releases.append(time.monotonic())  # noqa: E731
        methods = {"has_news": lambda _: True, "receive": lambda _: next(events), "release": lambda _: release()}
        return type("Start", (), methods | {"close": lambda _: None})()

    def _events(self, turns):
        for place, turn in enumerate(turns):
            if self.fails(turn.config.attention, turns[:place]):
                self.blamed = turn
                yield Failed("crashed", "it died", in_doubt=len(turns) > 1)
            yield AtGate(SMALL)
        for turn in turns:
            yield from (trial(turn), *([None] if turn.profile else []))

    def blame(self, turns, child, failure):
        return self.blamed, failure


def time_a_script(run, script, gpus=None, rounds=1):
    schedule.Scheduler(run, {cell.id: script for cell in run.results.cells}, [gpus] if gpus else []).time(
        run.results.cells, rounds
    )


def test_a_scripts_rows_take_turns_in_one_start_and_in_a_new_order_each_round(make_run):
    time_a_script(make_run(list("abc"), trial)[0], script := Script(), rounds=3)
    first, second, third = script.launches
    assert (second, third) == (first[::-1], first[1:] + first[:1])


def test_each_window_of_a_script_starts_on_a_rested_card(make_run, monkeypatch):
    run, _ = make_run(list("abc"), trial)
    monkeypatch.setattr(schedule, "_REST_SECONDS", 0.05)
    time_a_script(run, script := Script(), card(100))  # its load is always 0, as where NVML gives none
    assert [later - earlier >= 0.05 for earlier, later in pairwise(script.releases)] == [True, True]


class ScriptInWaves(Script):
    """`ms` gives a turn's time."""

    def __init__(self, ms, cores=0.5):
        super().__init__()
        self.ms, self.cores, self.waves, self.closed = ms, cores, [], set()

    def needs(self):
        return Needs(SMALL, 1, self.cores)

    def start(self, turns, place, wave):
        self.waves.append(wave)
        child = super().start(turns, place, wave)
        child.close = lambda: self.closed.add(turns[0].round)
        return child

    def _events(self, turns):
        yield from (AtGate(SMALL) for _ in turns)
        for turn in turns:
            times = {"seconds": self.ms(turn) / 1000, "step_ms": [self.ms(turn)]}
            yield from (Timed(Trial(round=turn.round, **SAMPLES | times)), *([None] if turn.profile else []))


def scattered(turn):
    return 100 + 10 * ((turn.round + (turn.config.attention == "a")) % 2)


def clear(turn):
    return {"a": 100, "b": 200}[turn.config.attention] + 0.01 * turn.round


@pytest.mark.parametrize(
    ("ms", "cores", "started", "trials"),
    [(scattered, 0.5, 5, 5), (clear, 0.5, 5, 3), (scattered, 1, 3, 3)],
    ids=["undecided", "decided", "no room"],
)
def test_a_scripts_last_rounds_start_with_the_first_and_are_timed_only_if_needed(make_run, ms, cores, started, trials):
    run, _ = make_run(["a", "b"], trial)
    cells, script = run.results.cells, ScriptInWaves(ms, cores)
    schedule.Scheduler(run, {cell.id: script for cell in cells}, []).time(cells, 3, further=2)
    assert (script.waves, script.closed) == ([started] * started, set(range(started)))
    assert (len(script.releases), [len(cell.trials) for cell in cells]) == (2 * trials, [trials] * 2)


def test_a_models_last_rounds_start_only_when_they_are_needed(make_run):
    run, events = make_run(["a", "b"], trial)
    scheduler(run, None).time(run.results.cells, 3, further=2)
    assert {number for _, _, number in events} == {0, 1, 2}


@pytest.mark.parametrize(("alone_too", "status"), [(True, "crashed"), (False, "ok")])
def test_a_row_that_fails_after_others_is_tried_alone(make_run, monkeypatch, alone_too, status):
    monkeypatch.setattr("random.sample", lambda cells, count: cells)
    run, _ = make_run(list("abc"), trial)
    time_a_script(run, script := Script(lambda name, before: name == "b" and (alone_too or before)))
    assert script.launches == [["a", "b", "c"], ["b"], ["a", "c"]]
    assert [cell.status for cell in run.results.cells] == ["ok", status, "ok"]
