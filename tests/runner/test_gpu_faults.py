"""What goes wrong on a real card costs its own row, and moves no other."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from attnbench.config.experiment import Experiment
from attnbench.runner.folder import RunFolder
from attnbench.runner.run import run_experiment
from tests.helpers import Unwatched

pytestmark = [pytest.mark.gpu, pytest.mark.alone]

# Large enough to keep the GPU busy.
BUSY = {
    "model": {"name": "gpt2", "layers": 2, "heads": 32, "width": 2048, "vocab": 512},
    "data": {"batch_size": 24},
    "device": "cuda",
    "measure": {"trials": 1, "seconds": 0.5},
}
NEIGHBOUR = """
import sys, torch
x = torch.randn(4096, 4096, device="cuda")
print("ready", flush=True)
sys.stdin.readline()
while True:
    (x @ x).sum().item()
"""


class Timeline(Unwatched):
    def __init__(self):
        self.stages, self.notes, self.ended = {}, [], None

    def note(self, text):
        self.notes.append(text)

    def stage(self, title, total=None):
        self.stages[title.split()[0]] = time.monotonic()

    def finished(self, cell, outcome):
        self.ended = time.monotonic()


def run(folder, progress=None, **config):
    return run_experiment(Experiment(BUSY | config), RunFolder(folder), progress or Unwatched()).cells


@pytest.fixture(scope="module")
def neighbour():
    """Another job, which starts to work when it is sent a line."""
    process = subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    yield process
    process.kill()


@pytest.fixture(scope="module")
def together(tmp_path_factory, neighbour):
    """Two runs that start at the same moment: each one's cell and timeline."""
    neighbour.stdout.readline()
    timelines, folders = [Timeline(), Timeline()], [tmp_path_factory.mktemp("run") for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        return [
            (cells[0], timeline) for cells, timeline in zip(pool.map(run, folders, timelines), timelines, strict=True)
        ]


def test_two_runs_take_turns(together, record_property):
    (first, before), (second, after) = sorted(together, key=lambda each: each[1].ended)
    assert "Waiting for another run to finish with this GPU." in after.notes
    assert after.stages["Checking"] > before.ended
    record_property("it_per_s", [first.metrics.it_per_s, second.metrics.it_per_s])
    assert second.metrics.it_per_s == pytest.approx(first.metrics.it_per_s, rel=0.02)


def test_a_full_card_and_an_illegal_access(together, tmp_path, record_property):
    sweep = {"attention": ["fills_the_card", "writes_out_of_bounds", "sdpa"]}
    full, illegal, plain = run(tmp_path, plugins=[Path(__file__).with_name("gpu_faults.py")], sweep=sweep)
    record_property("outcomes", [full.reason, illegal.reason, plain.metrics and plain.metrics.it_per_s])
    assert (full.status, illegal.status, plain.status) == ("oom", "crashed", "ok")
    assert "illegal memory access" in illegal.reason
    assert plain.metrics.it_per_s == pytest.approx(together[0][0].metrics.it_per_s, rel=0.02)
    assert plain.metrics.peak_memory_bytes == together[0][0].metrics.peak_memory_bytes


def test_another_job_marks_the_row(together, neighbour, tmp_path, record_property):
    neighbour.stdin.write(b"\n")
    neighbour.stdin.flush()
    (cell,) = run(tmp_path)
    record_property("outcome", [cell.metrics.it_per_s, cell.findings[0].message])
    assert (cell.status, cell.findings[0].kind) == ("ok", "noisy")
    assert "noisy" not in [finding.kind for finding in together[0][0].findings]
