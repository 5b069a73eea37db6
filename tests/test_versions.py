"""An install leaves a script's transformers and Lightning alone, and a script's ranking does without them."""

import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from attnbench import versions
from attnbench.errors import InputError
from tests.helpers import ROOT, tiny_run, workload_of

REQUIRED = {
    x.name: x for x in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
}
OLDER = {"transformers": "4.46.3", "lightning": "2.2.5"}


def test_older_releases_are_admitted_and_the_readme_lists_every_other_bound():
    readme = " ".join((ROOT / "README.md").read_text().split())
    for name, requirement in REQUIRED.items():
        if name in OLDER:
            assert OLDER[name] in requirement.specifier
        else:
            assert f"{name} {str(requirement.specifier).removeprefix('>=')}" in readme


def test_what_needs_a_newer_release_says_so(monkeypatch, tmp_path):
    monkeypatch.setattr(versions, "installed", OLDER.get)
    with pytest.raises(InputError, match=r"needs transformers 5\.17 or newer, and this environment has 4\.46\.3"):
        workload_of(tmp_path, model={"name": "hf", "id": "llama"})
    with pytest.raises(InputError, match=r"needs lightning 2\.6 or newer, and this environment has 2\.2\.5"):
        tiny_run(tmp_path)


@pytest.mark.slow
@pytest.mark.extended
def test_a_scripts_ranking_imports_neither():
    program = (
        "import sys, attnbench.cli.commands, attnbench.script.execute, attnbench.script.round;"
        "from attnbench.processes.worker import jobs, preload; preload(jobs.Imports.COMPILER);"
        "print(*{'lightning', 'transformers', 'torchmetrics'} & set(sys.modules), end='.')"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "."
