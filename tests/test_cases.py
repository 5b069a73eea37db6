import pytest

import attnbench
from attnbench.config.overrides import SHIPPED
from attnbench.report.html import FILE_NAME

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
