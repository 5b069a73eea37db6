"""Whole rankings of a script that has slips of its own."""

import sys

import pytest

from tests.helpers import by_backend
from tests.script.helpers import SCRIPTS, rank

SCRIPT = SCRIPTS / "slips.py"
KINDS = ("document_leak", "suspect_call", "ruined_weights")


def rows(slips, *overrides):
    return by_backend(rank([sys.executable, str(SCRIPT), *slips.split()], *overrides))


def found(cell):
    return {finding.kind: finding.message for finding in cell.findings if finding.kind in KINDS}


@pytest.mark.extended
def test_a_leak_and_dropout_in_a_later_evaluation_are_named():
    cell = rows("leak dropout", "attention=as_is")["as_is"]
    line = next(n for n, text in enumerate(SCRIPT.read_text().splitlines(), 1) if text.endswith("# the call"))
    assert cell.status == "ok"
    assert "first in head (Linear)" in found(cell)["document_leak"]
    assert found(cell)["suspect_call"].startswith(f"at slips.py:{line}, attention has dropout")
    assert not cell.check.suspect_calls


@pytest.mark.extended
def test_a_script_that_ruins_its_own_weights_is_told_so():
    cell = rows("nan", "attention=as_is")["as_is"]
    assert cell.status == "wrong"
    assert "with nothing swapped" in found(cell)["ruined_weights"]


@pytest.mark.extended
def test_a_row_that_ruins_the_weights_costs_no_other_row_and_the_script_gets_no_finding():
    cells = rows("", "attention=ruining,naive", f"plugins={SCRIPTS / 'ruining.py'}")
    assert {name: cell.status for name, cell in cells.items()} == {"as_is": "ok", "naive": "ok", "ruining": "wrong"}
    assert [name for name, cell in cells.items() if found(cell)] == ["ruining"]
    assert list(found(cells["ruining"])) == ["ruined_weights"]


@pytest.mark.extended
def test_uncompiled_flex_attention_that_ignores_the_lists_is_ranked_as_another_function():
    cells = rows("lists", "attention=naive")
    assert "ignores its BlockMask's lists" in cells["as_is"].different_function
    assert cells["naive"].vs_baseline.different_function
