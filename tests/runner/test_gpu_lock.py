"""The lock, with a made-up GPU beside cells that run on CPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from queue import Queue
from threading import Event

import pytest

from attnbench.config.experiment import Experiment
from attnbench.runner import gpu_lock
from attnbench.runner import machine as survey
from attnbench.runner.folder import RunFolder
from attnbench.runner.run import _gpus_to_ourselves, run_experiment
from tests.helpers import ROOT, TINY, Unwatched

pytestmark = pytest.mark.slow

GPU = "GPU-made-up"
OWN = {"model": f"{ROOT}/tests/workloads/own_models.py:Lit"}


class Watching(Unwatched):
    def __init__(self):
        self.waited, self.news = False, Event()

    def note(self, text):
        if text.startswith("Waiting"):
            self.waited = True
            self.news.set()


@pytest.fixture(autouse=True)
def _a_gpu(monkeypatch, tmp_path):
    real = survey.probe
    monkeypatch.setattr(survey, "probe", lambda *job: replace(real(*job), gpus=[GPU], backends=["sdpa"]))
    monkeypatch.setattr(gpu_lock, "_SHARED", tmp_path)
    monkeypatch.setattr("attnbench.runner.run._gpus_to_ourselves", _gpus_to_ourselves)  # conftest took it out


def run(progress, folder):
    return run_experiment(Experiment(TINY), RunFolder(folder), progress).cells[0].status == "ok"


def dry_run(config):
    def work(progress, folder):
        found = survey.survey(Experiment(TINY | config))
        return not survey.refusals(found, found.plan.cells, progress)

    return work


def backends(check):
    return lambda progress, folder: survey.backend_reports("cpu", (), check, progress)[1]["sdpa"].status == "ok"


@pytest.mark.parametrize(
    ("work", "waits"),
    [(run, True), (dry_run(OWN), True), (dry_run({}), False), (backends(True), True), (backends(False), False)],
    ids=["run", "dry run of an own model", "dry run", "backends --check", "backends"],
)
def test_only_work_that_needs_the_gpu_waits_for_the_run_that_has_it(work, waits, tmp_path):
    progress = Watching()
    with ThreadPoolExecutor(1) as pool, ExitStack() as first_run:
        first_run.enter_context(gpu_lock.locked([GPU], Unwatched()))
        second = pool.submit(work, progress, tmp_path / "run")
        second.add_done_callback(lambda _: progress.news.set())
        assert progress.news.wait(240)
        assert (progress.waited, second.done()) == (waits, not waits)
        first_run.close()
        assert second.result(240)


def test_the_second_holder_enters_only_when_the_first_has_left():
    def enter(*uuids):
        with gpu_lock.locked(uuids, Unwatched()):
            return True

    with ThreadPoolExecutor(2) as pool:
        with gpu_lock.locked([GPU], Unwatched()):
            both = pool.submit(enter, "GPU-next", GPU)
            assert pool.submit(enter, "GPU-other").result(60)
            with pytest.raises(TimeoutError):
                both.result(0.5)
        assert both.result(60)


def test_a_run_that_waits_is_told_who_holds_the_gpu():
    notes, progress = Queue(), Unwatched()
    progress.note = notes.put

    def enter():
        with gpu_lock.locked([GPU], progress):
            pass

    with ThreadPoolExecutor(1) as pool, gpu_lock.locked([GPU], Unwatched()):
        pool.submit(enter)
        assert notes.get(timeout=60).startswith("Waiting")
        assert f"process {os.getpid()} of" in notes.get(timeout=10)
