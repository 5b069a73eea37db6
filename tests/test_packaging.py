import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.helpers import ROOT

pytest.importorskip("build")
pytestmark = [
    pytest.mark.skipif(not (ROOT / "attnbench/models").is_symlink(), reason="needs a checkout"),
    pytest.mark.slow,
]


def built(tmp_path, links):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    )
    for name in () if links else ("attention", "models", "configs"):
        (source / "attnbench" / name).unlink()
        (source / "attnbench" / name).write_text(f"../{name}")  # as git writes a link where it cannot make one
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, source]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_wheel_has_one_package_with_everything_in_it(tmp_path):
    assert built(tmp_path, links=True).returncode == 0
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    assert {name.partition("/")[0] for name in names if "dist-info" not in name} == {"attnbench", "attnbench.pth"}
    needed = (
        "attention/backends/sdpa.py",
        "models/gpt2.py",
        "configs/quickstart.yaml",
        "configs/cases/varlen.yaml",
        "configs/cases/max_seqlen.py",
        "report/html/page.html",
        "report/html/sort.js",
    )
    assert {f"attnbench/{name}" for name in needed} <= names


def test_a_checkout_without_symlinks_does_not_build(tmp_path):
    done = built(tmp_path, links=False)
    assert done.returncode != 0
    assert "symbolic link" in done.stdout + done.stderr
