import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from attnbench.results import store
from attnbench.results.record import CodeEvent, Compile
from tests.helpers import ROOT
from tests.results.made_up import timed


def saved(name, results):
    Path(name).mkdir()
    store.save(results, Path(name))
    return name


@pytest.mark.parametrize(
    ("new", "options", "code", "said"),
    [
        (100, [], 0, "0 regressions in 1 cell"),
        (120, [], 0, "faster"),
        (97.5, [], 0, "slower"),
        (95, [], 1, "-5.0% (-6.9% to -3.1%)"),
        (95, ["--fail-slower", "6%"], 0, "slower"),
        (95, ["--run-noise", "6%"], 0, "-5.0% (-10.4% to +0.7%)"),
        (("oom", "too full"), [], 1, "REGRESSION; too full"),
        (("pending", "not yet"), [], 1, "REGRESSION"),
    ],
)
def test_what_is_a_regression(attnbench, new, options, code, said):
    status, out, _ = attnbench("compare", saved("old", timed({"a": 100})), saved("new", timed({"a": new})), *options)
    assert status == code
    assert said in out


def test_cells_match_across_versions_and_the_differences_are_named(attnbench):
    old, new = timed({"a": 100, "b": ("oom", "full"), "c": 1}), timed({"a": 100, "b": 50})
    new.environment.versions["torch"] = "2.13.0"
    new.environment.device = new.environment.device.model_copy(update={"power_limit_w": 300})
    for results, lines in ((old, ["m.py:3"]), (new, ["m.py:4", "k.py:9"])):
        breaks = [CodeEvent(where=where, reason="print") for where in lines]
        results.cells[0].compile = Compile(
            seconds=1, graph_breaks=len(breaks), recompiles=0, fullgraph=False, breaks=breaks
        )
    status, out, _ = attnbench("compare", saved("old", old), saved("new", new))
    assert status == 0
    for said in (
        "torch: 2.11.0 → 2.13.0",
        "Warning: the power limit differs",
        "oom → 410k",
        "Only in the old run: 1 cell",
    ):
        assert said in out
    assert ("new graph break at k.py:9" in out, "m.py" in out) == (True, False)


def test_bad_input_exits_2(attnbench):
    old, other = saved("old", timed({"a": 1})), saved("other", timed({"b": 1}))
    assert attnbench("compare", old, other)[::2] == (
        2,
        "no cell of other has the settings of a cell of old. Run the same config for both\n",
    )
    assert attnbench("compare", old, old, "--fail-slower", "0.03")[0] == 2
    assert attnbench("report", "nowhere")[0] == attnbench("report", old, "--format", "pdf")[0] == 2


def test_report_formats(attnbench):
    one, two = saved("one", timed({"a": 1})), saved("two", timed({"a": 2}))
    assert json.loads(attnbench("report", one, "--format", "json")[1]) == json.loads(
        Path("one/results.json").read_text()
    )
    assert len(json.loads(attnbench("report", one, two, "--format", "json")[1])["runs"]) == 2
    assert len(attnbench("report", one, two, "--format", "csv")[1].splitlines()) == 3
    assert attnbench("report", one, "--format", "md")[1].startswith("## made-up")
    attnbench("report", one, "--out", "one.md")
    assert Path("one.md").read_text(encoding="utf-8").startswith("## made-up")
    assert attnbench("report", one)[1] == "Report: one/report.html\n"
    assert attnbench("report", one, two)[1] == "Report: one/merged-report.html\n"
    assert "Tokens a second in each run" in Path("one/merged-report.html").read_text(encoding="utf-8")


def test_an_ascii_terminal_gets_its_report(attnbench):
    command = [
        sys.executable,
        ROOT / "attnbench/__main__.py",
        "report",
        saved("one", timed({"a": 1})),
        "--format",
        "md",
    ]
    env = os.environ | {"PYTHONIOENCODING": "ascii", "PYTHONPATH": str(ROOT), "PYTHONSAFEPATH": "1"}
    assert b"8 ? 1024 tokens" in subprocess.run(command, env=env, capture_output=True, check=True).stdout
