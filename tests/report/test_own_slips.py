"""What is wrong with the user's own training shows in every view."""

import csv
import io
import json

from rich.console import Console

from attnbench.report.advice import answers
from attnbench.report.flat import as_csv
from attnbench.report.html.page import render
from attnbench.report.markdown import markdown
from attnbench.report.sheets import sheets
from attnbench.report.terminal import print_results
from attnbench.results import store
from attnbench.results.record import Check
from attnbench.results.summary import summarise
from tests.helpers import ROOT, by_backend
from tests.results.made_up import timed

SCRIPT = {"script": {"command": ["python", "train.py"]}}


def ranked(**of_as_is):
    results = timed({"as_is": 10, "flex": 20, "naive": 5}, SCRIPT)
    by_backend(results)["as_is"].check = Check(operator=None, model=None, **of_as_is)
    summarise(results)
    return results


def in_the_terminal(results):
    console = Console(file=io.StringIO(), width=400)
    print_results(console, results)
    return console.file.getvalue()


def test_every_ratio_to_an_as_is_row_with_another_function_is_marked():
    results = ranked(different_function="it has no cap")
    for view in (in_the_terminal(results), markdown([results]), render([results])):
        assert "2.00× faster, different function" in view
        assert "2.00× slower, different function" in view
    marks = {row["attention"]: row["different_function"] for row in csv.DictReader(io.StringIO(as_csv([results])))}
    assert marks == {"as_is": "False", "flex": "True", "naive": "True"}
    stored = json.loads(results.model_dump_json())["cells"]
    assert [cell["vs_baseline"]["different_function"] for cell in stored] == [False, True, True]
    (answer,) = answers(results, sheets(results))
    assert "as_is computes a different function than the backends: it has no cap." in answer.text
    assert "different function" not in in_the_terminal(ranked())


def test_a_stored_note_on_the_soft_cap_becomes_the_mark():
    cells = [cell for cell in store.load(ROOT / "docs/stored/gemma2.json").cells if cell.vs_baseline]
    assert [cell.vs_baseline.different_function for cell in cells] == [cell.id != cell.baseline for cell in cells]


def test_the_terminal_shows_every_suspect_call_and_warns_in_the_recommendation():
    results = ranked(suspect_calls=["at a.py:1, one slip"])
    by_backend(results)["as_is"].trials[0].suspect_calls = ["at a.py:1, one slip", "at a.py:9, a later one"]
    by_backend(results)["flex"].check = Check(operator=0.1, model=0.1, suspect_calls=["at a.py:1, one slip"])
    summarise(results)
    text = in_the_terminal(results)
    assert "at a.py:1, one slip. Also at a.py:9, a later one." in text
    assert "But first see the findings" in text
