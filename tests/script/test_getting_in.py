"""attnbench gets into a script whatever its launcher does to the path, or says soon that it could not."""

import shlex
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest

from attnbench.errors import InputError
from tests.script.helpers import PLAIN, processes_with, rank

pytestmark = pytest.mark.slow

EXEC = [sys.executable, "-m", "attnbench", "exec", "sdpa_math", "--"]
LIBRARIES = sysconfig.get_path("purelib")
PYTHON, SCRIPT = map(shlex.quote, PLAIN)
ESCAPES = {
    "without site": (f"PYTHONPATH={LIBRARIES} {PYTHON} -S {SCRIPT}", "with -S"),
    "without variables": (f"env -i {PYTHON} {SCRIPT}", "without the variables"),
    "another environment": (f"PYTHONPATH={LIBRARIES} other/bin/python {SCRIPT}", "not installed for the script's"),
    "a container": ("./docker exec box python train.py", "has docker start the training"),
}


@pytest.fixture(autouse=True)
def _other_programs(_in_a_folder_of_its_own):
    venv.create("other", symlinks=True)
    # It has Docker's name and arguments, and only waits.
    Path("docker").symlink_to(sys.executable)
    Path("exec").write_text("import time; time.sleep(600)")


def test_exec_swaps_under_a_launcher_that_sets_the_path_and_isolates_python():
    code = "import torch; print(torch._C._nn.scaled_dot_product_attention in vars(torch.nn.functional).values())"
    line = f"export PYTHONPATH=$PWD; {PYTHON} -I -c {shlex.quote(code)}"
    assert subprocess.run([*EXEC, "sh", "-c", line], capture_output=True, text=True).stdout == "False\n"


@pytest.mark.parametrize("escape", ESCAPES)
def test_a_ranking_that_is_escaped_ends_within_seconds(escape, tmp_path):
    line, reason = ESCAPES[escape]
    began = time.monotonic()
    with pytest.raises(InputError, match=reason):
        rank(["sh", "-c", f"{line} --daemon={tmp_path}"], "attention=naive")
    assert time.monotonic() - began < 60  # the script would train for minutes
    assert not processes_with(str(tmp_path))


@pytest.mark.parametrize("escape", ESCAPES)
def test_an_exec_that_is_escaped_fails(escape):
    line, reason = ESCAPES[escape]
    done = subprocess.run([*EXEC, "sh", "-c", line], capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert reason in done.stderr


@pytest.mark.extended
def test_a_server_with_a_python_of_its_own_may_run_beside_the_training():
    server = f"PYTHONPATH={LIBRARIES} other/bin/python -c 'import torch, time; print(\"serving\"); time.sleep(2)'"
    line = f"{server} & {PYTHON} -c 'import torch, time; time.sleep(4)'; wait"
    done = subprocess.run([*EXEC, "sh", "-c", line], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "serving\n"), done.stderr


def test_a_python_that_a_scheduler_starts_for_a_ranking_runs_none_of_the_script():
    """The test stands for the scheduler: it starts a Python with the command's variables."""
    scheduler = (
        "import os; exec(open('submitted').read()); os.execve(PYTHON, [PYTHON, '-c', 'open(\"ran\", \"w\")'], ENV)"
    )
    submit = "import os, sys; print(f'PYTHON, ENV = {sys.executable!r}, {dict(os.environ)}')"
    waiting = [
        "sh",
        "-c",
        f"until [ -s submitted ]; do sleep 0.05; done; sleep 0.2; {PYTHON} -c {shlex.quote(scheduler)}",
    ]
    with subprocess.Popen(waiting), pytest.raises(InputError, match="srun attnbench run"):
        rank(["sh", "-c", f"{PYTHON} -c {shlex.quote(submit)} > submitted; sleep 60"], "script.may_write=submitted")
    assert not Path("ran").exists()


def test_getting_in_loads_none_of_the_libraries_that_may_be_importing_torch():
    """A script that begins with `import lightning` would otherwise meet it half imported."""
    code = "import sys, attnbench.script.round, attnbench.script.execute; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"lightning", "transformers", "pyarrow", "scipy"}.isdisjoint(loaded)
