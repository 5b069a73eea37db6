import runpy

import pytest

import attnbench
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

QUICK = ("device=cpu", "data.seq_len=200", "measure={trials: 1, seconds: 0.02, min_steps: 2}")


@pytest.mark.parametrize(("name", "rows"), [("own_model", 2), ("own_backend", 3)])
@pytest.mark.extended
def test_an_example_config(name, rows, tmp_path):
    run = attnbench.run(ROOT / "examples" / f"{name}.yaml", *QUICK, out=tmp_path)
    assert [row["status"] for row in run.rows()] == ["ok"] * rows
    assert attnbench.load(tmp_path).cells == run.cells
    assert "| sdpa (CPU flash) |" in run._repr_markdown_()


def test_the_callback():
    history = runpy.run_path(str(ROOT / "examples/callback.py"))["main"]()
    assert [figures["step"] for figures in history] == [20, 30]
    assert history[0]["tokens_per_s"] == pytest.approx(history[0]["it_per_s"] * 4 * 128)
