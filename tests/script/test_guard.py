"""A ranking does no harm: it changes no file that was there, and leaves no process."""

import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from attnbench.errors import InputError
from attnbench.script.start import MadeFiles, Start
from tests.helpers import cells_of
from tests.script.helpers import processes_with

PREAMBLE = "import os, pathlib, shutil, subprocess, sys\n"


def start(code, **script):
    """Run some code as a script that is being ranked, to its end."""
    config = cells_of({"script": {"command": [sys.executable, "-c", PREAMBLE + code], **script}})[0].config
    (run := Path("run").resolve()).mkdir(exist_ok=True)
    with Start(config, run / "cache", run / "log", made := MadeFiles(run)) as started:
        list(started.events(60))
    assert not started.failed, started.last_lines()
    return made


def test_only_files_with_a_fixed_name_could_collide_between_two_starts(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    made = start("import tempfile; tempfile.mkstemp(); pathlib.Path(tempfile.mkdtemp(), 'module.py').touch()")
    assert len(made.files()) == 2
    assert not made.could_collide()
    assert start("pathlib.Path('loss.csv').touch()").could_collide()


@pytest.fixture
def checkpoint():
    Path("out").mkdir()
    Path("link.pt").symlink_to("out/last.pt")
    Path("out/last.pt").write_text("a week of training")
    return Path("out/last.pt")


@pytest.mark.parametrize(
    "code",
    [
        "open('out/last.pt', 'wb')",
        "open(b'out/../out/last.pt', 'a')",
        "open('link.pt', 'r+')",
        "os.chdir('out'); os.open('last.pt', os.O_WRONLY)",
        "os.truncate('out/last.pt', 0)",
        "open('new', 'w').close(); os.replace('new', 'out/last.pt')",
        "open('new', 'w').close(); shutil.copy('new', 'out/last.pt')",
        "pathlib.Path('out/last.pt').rename('old.pt')",
        "os.rename('out', 'old')",
        "os.remove('out/last.pt')",
        "shutil.rmtree('out', ignore_errors=True)",
        "subprocess.run([sys.executable, '-c', 'open(\"out/last.pt\", \"w\")'])",
        "try: open('out/last.pt', 'w')\nexcept BaseException: os.system('echo > out/last.pt')",
        pytest.param("import torch; torch.save({}, 'out/last.pt')", marks=pytest.mark.slow),
        pytest.param("from safetensors.numpy import save_file; save_file({}, 'out/last.pt')", marks=pytest.mark.slow),
    ],
)
def test_a_file_that_was_there_ends_the_run_first(checkpoint, code):
    with pytest.raises(InputError, match=r"out/last.pt.*script.may_write"):
        start(code)
    assert checkpoint.read_text() == "a week of training"


def test_the_argument_that_it_names_allows_this_file_and_the_earlier_ones(checkpoint):
    (log := Path("a, b's log.csv").resolve()).touch()
    with pytest.raises(InputError, match="If the file may be lost") as raised:
        start(f"open({log.name!r}, 'w')", may_write=["out"])
    (argument,) = shlex.split(raised.value.message.rpartition("`--`: ")[2])
    (cell, *_) = cells_of({"script": {"command": [sys.executable]}}, argument)
    assert cell.config.script.may_write == (str(Path("out").resolve()), str(log))


def test_its_own_files_may_change_in_later_starts_and_are_listed(checkpoint):
    start("os.mkdir('logs'); os.system('echo > logs/native'); open('out/new.pt', 'w'); open('out/last.pt').read()")
    made = start("open('logs/native', 'a'); os.replace('out/new.pt', 'out/newer.pt'); open(os.devnull, 'w')")
    assert made.files() == [Path("logs/native").resolve(), Path("out/newer.pt").resolve()]


@pytest.mark.parametrize(
    "call", ["NamedTemporaryFile('w', dir='out')", "TemporaryFile(dir='out')", "TemporaryDirectory(dir='out')"]
)
def test_a_temporary_file_may_lie_beside_files_that_were_there(checkpoint, call):
    """Triton makes one for each kernel that it compiles."""
    assert not start(f"import tempfile\nwith tempfile.{call}: pass").files()


def test_only_new_files_in_the_temporary_folder_are_scratch(checkpoint, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(checkpoint.parent.resolve()))
    start("os.system('echo > out/kernel.o'); os.remove('out/kernel.o')")
    with pytest.raises(InputError, match=r"remove .*last.pt"):
        start("os.remove('out/last.pt')")


def test_a_resumed_run_does_not_own_what_was_written_in_between():
    made = start("open('kept', 'w'); open('trained', 'w')")
    time.sleep(0.02)
    Path("trained").write_text("for real")
    made.forget_what_changed_since()
    start("open('kept', 'w')")
    with pytest.raises(InputError, match="trained"):
        start("open('trained', 'w')")


def test_may_write_and_caches_are_open(checkpoint, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(cache := Path("hub").resolve()))
    cache.mkdir()
    (cache / "index").touch()
    start("open('out/last.pt', 'w').write('new'); open('hub/index', 'w')", may_write=["out"])
    assert checkpoint.read_text() == "new"


def test_another_sitecustomize_still_runs_and_wandb_cannot_be_switched_on(monkeypatch):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("MARK = 1")
    Path("site/wandb.py").write_text("def init(mode=None): return mode")
    monkeypatch.setenv("PYTHONPATH", str(Path("site").resolve()))
    start("import sitecustomize, wandb; assert sitecustomize.MARK and wandb.init(mode='online') == 'disabled'")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_attnbench(number, tmp_path):
    word = f"orphan-of-{tmp_path.name}"
    orphan = "import os, time; os.fork() and os._exit(0); time.sleep(600)"
    sleeper = f"[sys.executable, '-c', {orphan!r}, 'orphan-of-' + {tmp_path.name!r}]"
    code = f"subprocess.run({sleeper}, start_new_session=True); open('ready', 'w'); __import__('time').sleep(600)"
    ranking = "\n".join(
        [
            "import signal",
            "signal.signal(signal.SIGINT, signal.default_int_handler)",  # a shell's background jobs ignore it
            "from pathlib import Path",
            "from attnbench.config.schema import CellConfig",
            "from attnbench.script.start import MadeFiles, Start",
            f"config = CellConfig(script={{'command': {[sys.executable, '-c', PREAMBLE + code]}, 'directory': '.'}})",
            "Path('run').mkdir()",
            "with Start(config, Path('run/cache').resolve(), Path('log'), MadeFiles(Path('run').resolve())) as start:",
            "    list(start.events(600))",
        ]
    )
    with subprocess.Popen([sys.executable, "-c", ranking], stderr=subprocess.DEVNULL) as attnbench:
        wait_for(Path("ready").exists)
        assert processes_with(word)
        os.kill(attnbench.pid, number)
    wait_for(lambda: not processes_with(tmp_path.name))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)
