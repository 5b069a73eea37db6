import sys

import pytest

import attnbench
from attnbench.config.overrides import SHIPPED
from attnbench.report.advice import recommendations
from attnbench.report.html.page import FILE_NAME
from attnbench.report.table import tables
from tests.helpers import ROOT
from tests.script.helpers import rank

pytestmark = pytest.mark.slow

CASES = [f"cases/{path.stem}" for path in sorted(SHIPPED.glob("cases/*.yaml"))]


@pytest.mark.extended
@pytest.mark.parametrize("case", CASES)
def test_a_case_runs_at_cpu_size(case, tmp_path):
    run = attnbench.run(case, "device=cpu", "measure={trials: 1, seconds: 0.01, min_steps: 2}", out=tmp_path)
    for cell in run.cells:
        needs_xformers = cell.config.attention.startswith("xformers")
        assert (cell.status == "ok") != needs_xformers, cell.reason
        assert needs_xformers or not cell.vs_baseline.stand_in
    assert {row["part"] for row in run.rows()} == set(run.config.get("parts", [None]))
    assert (tmp_path / FILE_NAME).exists()


XFORMERS_ON_CPU = """
import torch
class LowerTriangularMask: ...
def memory_efficient_attention(q, k, v, attn_bias):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch._C._nn.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
"""


@pytest.mark.extended
def test_a_script_that_hands_xformers_sdpas_layout_is_told(tmp_path, monkeypatch):
    (package := tmp_path / "site/xformers/ops").mkdir(parents=True)
    (package / "fmha.py").write_text(XFORMERS_ON_CPU)
    (package / "__init__.py").write_text("from .fmha import *")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    monkeypatch.chdir(tmp_path)
    command = [sys.executable, str(ROOT / "benchmarks/xformers_script.py"), "--transpose={transpose}"]
    results = rank(command, "attention=sdpa", "vars.transpose=0,1")
    advice = recommendations(results, tables(results))
    assert [cell.status for cell in results.cells] == ["ok"] * 4
    for cell in results.cells:
        is_swapped = "160 heads of 2 tokens" in str(cell.findings)
        assert is_swapped == ("mix up its heads" in advice[cell.group]) == (not cell.config.vars["transpose"])
