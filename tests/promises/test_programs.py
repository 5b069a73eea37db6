"""A program that follows the docs works."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("part", ["commands", "notebook", "plugins", "modules", "models", "training_script"])
def test_the_public_surface(part, tmp_path):
    program = Path(__file__).with_name("program.py")
    done = subprocess.run([sys.executable, program, part], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
