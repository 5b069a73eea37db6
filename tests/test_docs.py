import re
import runpy
import shlex

import pytest

from attnbench.config.experiment import Experiment
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_table_of_backends_is_current():
    page = runpy.run_path(str(ROOT / "docs/backends_table.py"))["current_page"]()
    assert page == (ROOT / "docs/backends.md").read_text(encoding="utf-8"), "run: python docs/backends_table.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere_and_commands_are_accepted(page, monkeypatch):
    text = page.read_text(encoding="utf-8")
    assert text.startswith("# ")
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists(), target
    monkeypatch.chdir(ROOT)
    for command in re.findall(r"^attnbench (?:run|fit) (.+)$", text.replace("\\\n", ""), re.MULTILINE):
        ours, _, script = command.removeprefix("-- ").rpartition(" -- ") if "-- " in command else (command, "", "")
        words = shlex.split(ours.partition(" --")[0], comments=True)
        config = None if script and (not words or "=" in words[0]) else words.pop(0)
        if "runs/" not in ours.partition(" --")[0]:
            Experiment(config, words, shlex.split(script, comments=True))
