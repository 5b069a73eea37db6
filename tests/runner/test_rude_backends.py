"""What one backend or one cell does costs its own row, and nothing else."""

import os
import subprocess
import sys

import numpy as np
import pytest

from attnbench.errors import InputError
from attnbench.processes.logs import MAX_BYTES
from attnbench.results import store
from tests.helpers import QUICK, by_backend, tiny_run

pytestmark = pytest.mark.slow

PLUGIN = """
import os, torch
from attnbench.attention import register

kept = []

def backend(function):
    def attend(q, k, v, plan):
        function()
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return torch._C._nn.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)
    register(function.__name__, supports={"causal"})(attend)

@backend
def floods():
    print("x" * 1_000_000)

@backend
def keeps_200_mib():
    kept or kept.append(torch.ones(50 << 20))

@backend
def names_a_file():
    raise RuntimeError("cannot open " + os.fsdecode(b"/data/caf\\xe9"))

@backend
def sees_no_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
"""


def test_each_fault_costs_one_row(tmp_path):
    (tmp_path / "rude.py").write_text(PLUGIN)
    statuses = {"sees_no_gpu": "ok", "floods": "ok", "keeps_200_mib": "oom", "names_a_file": "crashed"}
    config = {"plugins": [tmp_path / "rude.py"], "memory_limit": "100MiB", "sweep": {"attention": list(statuses)}}
    tiny_run(tmp_path / "run", **config)
    cells = by_backend(store.load(tmp_path / "run"))
    assert {name: cell.status for name, cell in cells.items()} == statuses
    assert "cannot open /data/caf" in cells["names_a_file"].reason
    assert 0 < (tmp_path / f"run/logs/{cells['floods'].id}.log").stat().st_size <= MAX_BYTES


def test_a_token_beyond_one_cells_vocabulary(tmp_path):
    tokens = np.arange(3000) % 500
    tokens[1234] = 600
    tokens.astype("<u2").tofile(tmp_path / "rare.bin")
    data = {"name": "text", "path": tmp_path / "rare.bin", "batch_size": 2, "seq_len": 64}
    config = {"data": data, "sweep": {"model.vocab": [512, 1024]}, "measure": QUICK | {"min_steps": 100}}
    small, large = tiny_run(tmp_path / "run", **config).cells
    assert (small.status, "token 600" in small.reason, large.status) == ("unsupported", True, "ok")


def test_a_closed_pipe_costs_no_report(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    tiny = ["attention=sdpa", "data.seq_len=64", "device=cpu", "measure={trials: 1, seconds: 0.02, min_steps: 2}"]
    command = [sys.executable, "-m", "attnbench", "run", "quickstart", *tiny, "--out", tmp_path]
    assert subprocess.run(command, stdout=writer, stderr=writer).returncode == 0
    os.close(writer)
    assert (tmp_path / "report.html").exists()


def test_a_folder_that_the_user_made_is_never_deleted(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "bad.py").write_text(f"open({str(tmp_path / 'new/notes.txt')!r}, 'w')\n1 / 0")
    for name in ("mine", "new", "other"):
        with pytest.raises(InputError):
            tiny_run(tmp_path / name, plugins=[tmp_path / "bad.py"])
    left = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if "pycache" not in str(path)}
    assert left == {"bad.py", "mine", "new", "new/notes.txt"}


def test_a_resume_notices_a_new_version_of_a_package_that_a_plugin_imports(tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text("def attend():\n    from my_kernels import attention")
    (about := tmp_path / "site/my_kernels-1.dist-info").mkdir(parents=True)
    (about / "top_level.txt").write_text("my_kernels")
    (about / "METADATA").write_text("Name: my-kernels\nVersion: 1.0")
    monkeypatch.syspath_prepend(about.parent)
    config = {"plugins": [tmp_path / "plugin.py"], "measure": QUICK | {"budget": "0.001ms"}}
    tiny_run(tmp_path / "run", **config)
    (about / "METADATA").write_text("Name: my-kernels\nVersion: 1.1")
    with pytest.raises(InputError, match=r"my-kernels was 1\.0 and is 1\.1"):
        tiny_run(tmp_path / "run", **config)
