import errno
import subprocess
import sys

import pytest

from attnbench.results.store import load
from tests.helpers import FAULTS, ROOT

pytestmark = pytest.mark.slow

TINY = ["model.preset=tiny", "data.seq_len=64", "device=cpu", "measure={trials: 1, seconds: 0.02, min_steps: 2}"]


def test_a_run_ends_with_its_table_and_takes_a_new_folder(attnbench, tmp_path):
    (tmp_path / "runs/quickstart").mkdir(parents=True)
    code, out, _ = attnbench("run", "quickstart", *TINY, f"plugins={FAULTS}", "attention=sdpa,raises,naive")
    assert code == 0
    rows = [line.split()[0] for line in out.partition("vs baseline")[2].splitlines()[1:4]]
    assert (sorted(rows[:2]), rows[2]) == (["naive", "sdpa"], "raises")
    assert "[bold]for[/bold]" in out
    assert "tell nothing about a GPU" in out
    assert "Report: runs/quickstart-2/report.html" in out.splitlines()
    assert (tmp_path / "runs/quickstart-2/report.html").exists()
    assert len(load(tmp_path / "runs/quickstart-2").cells) == 3


def test_exit_status_1_without_a_measured_cell_or_under_strict(attnbench):
    assert attnbench("run", "quickstart", *TINY, "attention=flex")[0] == 1
    assert attnbench("run", "quickstart", *TINY, "attention=sdpa,flex", "--strict")[0] == 1


def test_a_dry_run_lists_cells_and_refusals_and_writes_nothing(attnbench, tmp_path):
    code, out, _ = attnbench("run", "quickstart", *TINY, "attention=sdpa,natten", "--dry-run")
    assert code == 0
    assert "unsupported: natten cannot run this: it only does neighborhoods" in out
    assert "1 of 2 cells would run" in out
    assert not list(tmp_path.iterdir())


def test_a_bad_config_exits_2_without_torch_or_a_traceback(tmp_path):
    (tmp_path / "bad.yaml").write_text("model: gpt2\nattention: flashattn\n")
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", "bad.yaml"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    *imports, message = done.stderr.splitlines()
    assert done.returncode == 2
    assert message.startswith('bad.yaml, line 2: attention: unknown backend "flashattn"')
    assert all(line.startswith("import time:") for line in imports)
    assert not {"torch", "scipy", "matplotlib"} & {line.split()[-1] for line in imports}


@pytest.mark.parametrize(
    ("plugin", "message"),
    [("", 'own.yaml, line 3: attention: unknown backend "mine"'), ("\n1 / 0", "own.py, line 2: ZeroDivisionError")],
)
def test_what_only_a_plugin_can_tell_exits_2_too(attnbench, tmp_path, plugin, message):
    (tmp_path / "own.py").write_text(plugin)
    (tmp_path / "own.yaml").write_text("model: gpt2\nplugins: own.py\nattention: mine\n")
    code, _, errors = attnbench("run", "own.yaml")
    assert code == 2
    assert errors.splitlines()[-1].startswith(message)
    assert not (tmp_path / "runs/own").exists()


@pytest.mark.extended
def test_backends_says_what_works_and_what_is_wrong(attnbench, tmp_path, monkeypatch):
    monkeypatch.setattr("attnbench.runner.machine.probe", _only("sdpa_math", "natten", "scale_dropped"))
    code, out, _ = attnbench("backends", "--check", "--plugin", FAULTS)
    statuses = dict(line.split()[:2] for line in out.splitlines()[2:] if not line.startswith(" "))
    assert (statuses["sdpa_math"], statuses["scale_dropped"], code) == ("ok", "wrong", 1)
    assert statuses["natten"] != "missing" or "pip install natten" in out


def _only(*names):
    from dataclasses import replace

    from attnbench.runner.machine import probe

    return lambda workplace: replace(probe(workplace), backends=list(names))


@pytest.mark.parametrize(
    ("given", "right"),
    [
        ("run attention=sdpa python train.py --lr 1", "run attention=sdpa -- python train.py --lr 1"),
        ("run train.py", "run -- python train.py"),
        ("exec naive --plugin mine.py torchrun train.py", "exec naive --plugin mine.py -- torchrun train.py"),
    ],
)
def test_a_script_without_the_two_dashes_gets_its_command(given, right, attnbench):
    code, _, errors = attnbench(*given.split())
    assert (code, errors.split(": ", 1)[1].strip().endswith(f"attnbench {right}")) == (2, True)


def test_a_full_disk_gets_the_command_to_go_on(attnbench, monkeypatch):
    def run_out_of_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("attnbench.cli.commands.run_experiment", run_out_of_space)
    code, _, errors = attnbench("run", "quickstart", "--out", "here")
    assert (code, "the disk is full" in errors, "attnbench run quickstart --out here" in errors) == (2, True, True)
