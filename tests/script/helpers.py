import sys
from pathlib import Path

import psutil

from attnbench.config.experiment import Experiment
from attnbench.runner.folder import RunFolder
from attnbench.runner.run import run_experiment
from tests.helpers import QUICK, Unwatched

SCRIPTS = Path(__file__).with_name("scripts")
PLAIN = [sys.executable, str(SCRIPTS / "plain.py")]
BACKENDS = str(SCRIPTS / "backends.py")


def rank(command, *overrides, **measure):
    """In the working directory, into the folder `run`."""
    config = {"device": "cpu", "measure": QUICK | {"timeout": 120} | measure}
    return run_experiment(Experiment(config, overrides, command), RunFolder(Path("run")), Unwatched())


def processes_with(word):
    return [x for x in psutil.process_iter(["cmdline"]) if word in " ".join(x.info["cmdline"] or ())]
