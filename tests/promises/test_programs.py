"""A program that follows the docs keeps working."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import cells_of

RELEASED = Path(__file__).with_name("391f2f3")
CELL_IDS = json.loads((RELEASED / "cell-ids.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("part", ["commands", "notebook", "plugins", "modules", "models", "training_script"])
def test_the_public_surface(part, tmp_path):
    program = Path(__file__).with_name("program.py")
    done = subprocess.run([sys.executable, program, part], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def keys_with_defaults(section, prefix=""):
    for name, value in section["properties"].items():
        inner = [option for option in value.get("anyOf", ()) if "properties" in option]
        if not inner:
            yield prefix + name, value.get("default")
        for option in inner:
            yield from keys_with_defaults(option, f"{prefix}{name}.")


def test_every_config_key_keeps_its_name_and_its_default():
    """A cell's id leaves out the defaults, so a changed default would give one id to two different cells."""
    printed = subprocess.run([sys.executable, "-m", "attnbench", "schema"], capture_output=True, check=True).stdout
    now = list(keys_with_defaults(json.loads(printed)))
    released = json.loads((RELEASED / "config-keys.json").read_text())
    assert [
        (key, default) for key, defaults in released.items() for default in defaults if (key, default) not in now
    ] == []


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("config", CELL_IDS)
def test_a_shipped_config_keeps_its_cells_and_their_ids(config, device):
    assert set(CELL_IDS[config][device].split()) <= {cell.id for cell in cells_of(config, device=device)}
