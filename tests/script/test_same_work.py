"""The real scheduler, timer, choice of steps and verdicts, with a simulated script on a simulated clock."""

import os
import random
from dataclasses import dataclass
from statistics import fmean
from types import SimpleNamespace

import pytest

from attnbench.config.schema import MeasureSettings
from attnbench.processes.messages import AtGate, Timed
from attnbench.results.ranking import next_round
from attnbench.results.record import Footprint, Trial
from attnbench.results.summary import summarise
from attnbench.runner.launcher import Launcher
from attnbench.runner.schedule import Scheduler
from attnbench.script.same_work import SameWork
from attnbench.script.timed_steps import Row, Step
from attnbench.script.turns import Turns
from attnbench.timing.timer import time_window, warm_up
from tests.results.made_up import planned

RUNS = int(os.environ.get("RUNS", "20"))  # of each kind. The figures in the docs are from 400


@dataclass
class Script:
    """A step takes 40 ms and 0.2 ms for each token, times the row's own factor, and scatters by 3%."""

    lengths: range = range(300, 301)
    samples_every: int | None = None
    is_seen_sampling: bool = True  # or else that is compiled, or makes no attention call
    evaluates_every: int | None = None
    scripts_shape_ms: float = 0  # paid once for each shape, by whichever row meets it
    rows_shape_ms: float = 0  # paid once for each shape by the row `equal`
    stalls_every: int | None = None  # steps of the row `equal`, for two seconds

    def long_run_ms(self, factor):
        sampling = 600 / self.samples_every if self.samples_every and self.samples_every <= 32 else 0
        return factor * (40 + 0.2 * fmean(self.lengths) + sampling)


FACTORS = {"as_is": 1, "equal": 1, "slower": 1.1}
KINDS = {
    "steady": Script(),
    "changing lengths": Script(range(200, 400)),
    "sampling": Script(samples_every=4),
    "rare sampling": Script(samples_every=24),
    "unseen sampling": Script(samples_every=7, is_seen_sampling=False),
    "sampling every 45 steps": Script(samples_every=45),
    "unseen work every 45 steps": Script(samples_every=45, is_seen_sampling=False),
    "evaluation": Script(evaluates_every=6),
    "the script's first uses": Script(range(200, 400, 16), scripts_shape_ms=300),
    "a row's first uses": Script(range(200, 400), rows_shape_ms=200),
    "all at once": Script(range(200, 400, 4), 8, evaluates_every=50, scripts_shape_ms=100, rows_shape_ms=200),
}


class Start(Launcher):
    """It is the launcher, the start and the clock. Each start has the same batches, as a seeded script does."""

    most_turns, pipes = 3, ()

    def __init__(self, script, seed):
        self.script, self.seed, self.noise, self.now = script, seed, random.Random(-seed), 0.0

    def needs(self):
        return None

    def start(self, turns, place, wave):
        self.batches, self.number, self.own_steps, self.met = random.Random(self.seed), 0, 0, set()
        self.events = self.round(turns)
        return self

    def round(self, jobs):
        turns, measure = Turns(jobs[0].measure, lambda steps: [steps]), jobs[0].measure

        def window(place, warm=False):
            self.row = jobs[place].config.attention
            if warm:
                yield from (None, None)
                yield from warm_up(self, measure, lambda: 0)
            return (yield from time_window(self, measure, 0.1)).step_ms

        def steps():
            for place in range(len(jobs)):
                turns.begin(place)
                turns.add_window((yield from window(place, warm=True)))
                yield from turns.even_out(window)

        for _ in steps():
            turns.add(self.step())
        work = turns.work
        chosen = work.chosen()
        # A row without like steps is left for the next start, where it comes first.
        timed = list(zip(jobs, work.rows, chosen, strict=True))[: [*chosen, []].index([])]
        yield from [AtGate(Footprint(working_bytes=0, waiting_bytes=0))] * len(timed)
        for job, row, steps in timed:
            ms, cost = [step.ms for step in steps], work.shape_cost_ms(row)
            unknown = dict.fromkeys(("tokens", "slots", "flops"))
            trial = Trial(round=job.round, seconds=sum(ms) / 1000, step_ms=ms, warmup_steps=0, steady=True, **unknown)
            yield Timed(trial.model_copy(update={"shape_cost_ms": cost, "shapes": work.shapes()}))
            yield from [None] * job.profile
        yield None

    def step(self):
        script, length, self.number = self.script, self.batches.choice(self.script.lengths), self.number + 1
        samples, evaluates = (bool(n and self.number % n == 1) for n in (script.samples_every, script.evaluates_every))
        ms = (
            FACTORS[self.row] * (40 + 0.2 * length + 600 * samples) * self.noise.lognormvariate(0, 0.03)
            + 900 * evaluates
        )
        ms += script.scripts_shape_ms * (length not in self.met)
        ms += script.rows_shape_ms * (self.row == "equal" and (self.row, length) not in self.met)
        self.own_steps += self.row == "equal"
        ms += 2000 * bool(script.stalls_every and self.row == "equal" and self.own_steps % script.stalls_every == 15)
        self.met |= {length, (self.row, length)}
        self.now += ms / 1000
        return Step(self.number, ms, length, length, 8 * (samples and script.is_seen_sampling), int(evaluates))

    def receive(self):
        return next(self.events)

    def settled(self, *expected):
        return self.now

    def between(self, first, second):
        return 1000 * (second - first)

    glance = mark = settled
    has_news = passed = release = close = lambda *_: True


def ranked(script, seed):
    random.seed(seed)
    results = planned({"script": {"command": ["true"]}, "plugins": [__file__]}, "attention=equal,slower")

    def keep(cell, timed, profiled):
        cell.trials.append(timed.trial)
        cell.status = "ok"

    run = SimpleNamespace(results=results, out_of_time=False, stage=lambda *_: None, keep=keep, workplace=None)
    scheduler = Scheduler(run, dict.fromkeys((cell.id for cell in results.cells), Start(script, seed)), [])
    while due := next_round(results.cells, results.measure.trials):
        scheduler.time(due)
        summarise(results)
    return {cell.config.attention: cell for cell in results.cells}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_equal_rows_are_not_told_apart_and_a_tenth_is(kind, record_property):
    runs = [ranked(KINDS[kind], seed) for seed in range(RUNS)]
    false = fmean(cells["equal"].vs_baseline.verdict in ("faster", "slower") for cells in runs)
    found = fmean(cells["slower"].vs_baseline.verdict == "slower" for cells in runs)
    record_property("false and found", (false, found))
    print(kind, false, found)
    assert (false <= 0.05, found >= 0.9) == (True, True), (false, found)
    for name, factor in FACTORS.items():
        step_ms = fmean(cells[name].metrics.step_ms for cells in runs)
        assert step_ms == pytest.approx(KINDS[kind].long_run_ms(factor), rel=0.03)


def test_what_a_row_pays_for_each_new_shape_is_shown_beside_its_speed():
    cells = ranked(KINDS["a row's first uses"], 0)
    said = {name: [x.message for x in cell.findings if x.kind == "shape_cost"] for name, cell in cells.items()}
    assert (said["as_is"], said["slower"], len(said["equal"])) == ([], [], 1)
    assert max(trial.shape_cost_ms for trial in cells["equal"].trials) == pytest.approx(200, rel=0.1)
    assert cells["equal"].trials[0].shapes == pytest.approx(200, rel=0.35)


def test_a_cost_for_shapes_that_never_repeat_is_part_of_the_long_run():
    cells = ranked(Script(range(100_000, 110_000), rows_shape_ms=20_000), 0)
    assert cells["equal"].vs_baseline.ratio == pytest.approx(21 / 41, rel=0.05)


@pytest.mark.parametrize("cost", ["rows_shape_ms", "scripts_shape_ms"])
def test_a_second_for_each_of_some_hundred_shapes_is_no_part_of_the_long_run(cost):
    """As with cuDNN's plans. Few shapes come twice in a row's usual time."""
    measure = MeasureSettings()
    for seed in range(20):
        names = random.Random(seed).sample(list(FACTORS), 3)
        jobs = [
            SimpleNamespace(config=SimpleNamespace(attention=x), measure=measure, round=0, profile=0) for x in names
        ]
        start = Start(Script(range(200, 500), **{cost: 1000}), seed).start(jobs, 0, 1)
        steps = [ms for message in start.events if isinstance(message, Timed) for ms in message.trial.step_ms]
        assert max(steps) < 200, seed


@pytest.mark.parametrize("every", [20, 40])
def test_a_rows_own_stalls_count(every):
    assert ranked(Script(stalls_every=every), 0)["equal"].vs_baseline.ratio < 0.8


def test_unlike_sampling_steps_of_one_cycle_all_count_as_often_as_they_come():
    history = [Step(n, 10 + (calls := (1, 1, 6, 11)[n % 4]), calls_without_gradients=calls) for n in range(1, 30)]
    work = SameWork(history, [Row(timed=history[5:16]), Row(timed=history[18:28])], min_steps=4, seconds=0)
    assert [sorted(step.ms for step in steps) for steps in work.chosen()] == [[11, 11, 11, 11, 16, 16, 21, 21]] * 2
