"""Commands that are stopped at random moments, again and again, and then finish."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest

from attnbench.fit import checkpoint
from attnbench.results import store
from tests.script.helpers import PLAIN

pytestmark = pytest.mark.slow

# Each start waits for torch to load, so only a few are made by default.
MOMENTS = int(os.environ.get("MOMENTS", "1"))
IN_ONE_FOLDER = 4
TINY = ["quickstart", "device=cpu", "data.seq_len=64"]
MEASURE = "measure={trials: 3, seconds: 0.02, min_steps: 2}"
# The arguments, and the stages after one of which the kill comes, each with about the seconds that it takes.
COMMANDS = {
    "run": (["run", *TINY, "attention=sdpa,naive", MEASURE], {"Checking": 2, "Timing": 3, "Loading": 5}),
    "fit": (
        ["fit", *TINY, "attention=sdpa", "train={steps: 120, checkpoint_every: 2, validate_every: 40}"],
        {"Training": 4, "Checking": 1},
    ),
    "script": (["run", "device=cpu", "attention=naive", MEASURE], {"Timing": 9, "Recording": 6, "Checking": 1}),
}


def survivors(folder):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("RUN_UNDER_TEST") == str(folder):
                found.append(process)
    return found


def start(kind, out):
    script = ["--", *PLAIN] if kind == "script" else []
    return subprocess.Popen(
        [sys.executable, "-m", "attnbench", *COMMANDS[kind][0], "--out", out, *script],
        env=os.environ | {"RUN_UNDER_TEST": str(out)},
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    )


def stored(out):
    """Each cell's trials and the checkpoint's step. Reading them shows that they open."""
    results, saved = out / "results.json", out / "training/checkpoint.pt"
    trials = {cell.id: cell.trials for cell in store.load(results).cells} if results.exists() else {}
    return trials, checkpoint.load(saved)["step"] if saved.exists() else 0


def assert_nothing_is_lost(before, now):
    assert all(now[0][own][: len(trials)] == trials for own, trials in before[0].items())
    assert now[1] >= before[1]


@pytest.mark.parametrize("folder", range(0, MOMENTS, IN_ONE_FOLDER))
@pytest.mark.parametrize("kind", COMMANDS)
def test_all_opens_and_resumes_and_no_process_is_left(kind, folder, tmp_path, record_property):
    out, generator, kept, kills = tmp_path / "run", random.Random(f"{kind} {folder}"), ({}, 0), 0
    for number in range(folder, min(MOMENTS, folder + IN_ONE_FOLDER)):
        stages = COMMANDS[kind][1]
        stage = generator.choice(list(stages)) if number else next(iter(stages))
        gentle = kind == "run" if MOMENTS == 1 else number % 8 == 7
        sent = generator.choice([signal.SIGINT, signal.SIGTERM]) if gentle else signal.SIGKILL
        process = start(kind, out)
        # A resumed run skips the stages that it has behind it.
        next((line for line in process.stderr if any(word in line for word in (stage, "Timing", "Training"))), None)
        time.sleep(generator.uniform(0, stages[stage]))
        process.send_signal(sent)
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode in (0, 130, -sent)
        kills += process.returncode != 0
        psutil.wait_procs(survivors(out), timeout=10)
        assert not survivors(out)
        assert_nothing_is_lost(kept, kept := stored(out))
    record_property("kills", kills)
    process = start(kind, out)
    errors = process.communicate()[1]
    assert process.returncode == 0, errors
    assert_nothing_is_lost(kept, stored(out))
    assert {cell.status for cell in store.load(out).cells} == {"ok"}
