import subprocess
import sys
from pathlib import Path

import psutil

from attnbench.changes import Changes
from attnbench.config.experiment import Experiment
from attnbench.config.schema import CellConfig
from attnbench.runner.folder import RunFolder
from attnbench.runner.run import run_experiment
from tests.helpers import QUICK, Unwatched

SCRIPTS = Path(__file__).with_name("scripts")
PLAIN = [sys.executable, str(SCRIPTS / "plain.py")]
FP32 = [sys.executable, str(SCRIPTS / "fp32.py")]
EXEC = [sys.executable, "-m", "attnbench", "exec"]
BACKENDS = str(SCRIPTS / "backends.py")


def rank(command, *overrides, **measure):
    """In the working directory, into the folder `run`."""
    config = {"device": "cpu", "measure": QUICK | {"timeout": 120} | measure}
    return run_experiment(Experiment(config, overrides, command), RunFolder(Path("run")), Unwatched())


def changes_of(settings, habits):
    script = {"script": {"command": ["script"], "directory": "."}, "attention": "as_is"}
    return Changes(CellConfig.model_validate(script | settings), habits)


def lines_of(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [line.split() for line in done.stdout.splitlines()]


def losses(lines):
    return [float(line[1]) for line in lines if line[0] == "loss"]


def processes_with(word):
    return [x for x in psutil.process_iter(["cmdline"]) if word in " ".join(x.info["cmdline"] or ())]
