import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.protection.helpers import MACHINES, Place, wait_for

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture
def place(request, monkeypatch):
    """Unlike `tmp_path`, it lies where a user without rights can reach it."""
    root = Path(tempfile.mkdtemp(prefix="attnbench-test-"))
    root.chmod(0o755)
    made = Place(root, MACHINES[getattr(request, "param", "root")])
    monkeypatch.chdir(made.project)
    for name in [name for name in os.environ if name.startswith(("HF_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(made.home))
    monkeypatch.setenv("TMPDIR", str(made.temporary))
    yield made
    wait_for(lambda: not made.processes())  # a keeper cleans up after attnbench has been killed
    shutil.rmtree(root)
