import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from tests.protection import changer, machines

HERE = Path(__file__).parent
MACHINES = {
    "root": "",
    "user": "no rights",
    "root in Docker": "no namespaces",
    "user in Docker": "no rights,no namespaces",
    "bare": "no namespaces,no seccomp",
}
PREAMBLE = "import os, shutil, subprocess, sys, tempfile, time\nfrom pathlib import Path\n"

with_a_view = pytest.mark.parametrize("place", ["root", "user"], indirect=True)
with_the_guard = pytest.mark.parametrize("place", ["root in Docker", "user in Docker"], indirect=True)
with_both = pytest.mark.parametrize("place", ["user", "user in Docker"], indirect=True)
as_root = pytest.mark.skipif(bool(os.geteuid()), reason="needs root, to set the scene")


class Place:
    """A user's folders. `elsewhere` lies outside the project, below folders of root's."""

    def __init__(self, root, restrictions):
        self.root, self.restrictions = root, restrictions
        self.home, self.temporary, self.run = root / "home", root / "tmp", root / "run"
        self.project, self.elsewhere = root / "project", root / "data/teams/me"
        for folder in (self.home, self.temporary, self.run, self.project, self.elsewhere):
            folder.mkdir(parents=True)
        changer.plant(self.project)
        changer.plant(self.elsewhere)

    def snapshot(self):
        found = changer.snapshot(self.root, with_times=True)
        return {path: state for path, state in found.items() if not path.startswith("run/")}

    def processes(self):
        """All that were started here and still run. A keeper's command names no path, so they are known by HOME."""
        running = psutil.process_iter(["environ"])
        return [each for each in running if (each.info["environ"] or {}).get("HOME") == str(self.home)]

    def on_this_machine(self, *command):
        if "no rights" in self.restrictions and not os.geteuid():
            for folder in (self.home, self.temporary, self.run, self.project, self.elsewhere):
                for path in (folder, *folder.rglob("*")):
                    if not path.lstat().st_uid and not path.is_mount():
                        os.lchown(path, machines.USER, path.lstat().st_gid or machines.USER)
        return [sys.executable, str(HERE / "machines.py"), self.restrictions, *map(str, command)]

    def starter(self, command, may_write=(), run=None):
        words = [sys.executable, "-c", PREAMBLE + command] if isinstance(command, str) else list(map(str, command))
        settings = {"command": words, "may_write": list(map(str, may_write)), "run": str(run or self.run)}
        return self.on_this_machine(sys.executable, HERE / "one_start.py", json.dumps(settings))

    def start(self, command, **settings):
        """Run some code, or a command, to its end as a start of a ranking."""
        done = subprocess.run(self.starter(command, **settings), capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, done.stderr
        return SimpleNamespace(**json.loads(done.stdout))

    def start_unharmed(self, command, **settings):
        before, outcome = self.snapshot(), self.start(command, **settings)
        assert self.snapshot() == before
        return outcome

    def ranker(self, *command, keys=("attention=as_is",)):
        quick = ["device=cpu", "measure={trials: 1, seconds: 0.02, min_steps: 2, timeout: 120}", *keys]
        out = ["--out", self.run / "ranking"]
        return self.on_this_machine(sys.executable, "-m", "attnbench", "run", *quick, *out, "--", *command)

    def rank(self, *command, **settings):
        return subprocess.run(self.ranker(*command, **settings), capture_output=True, text=True, timeout=600)


def succeeded(outcome):
    assert (outcome.stopped, outcome.failed) == (None, False), outcome.output
    return outcome.output


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
