"""Compiled code that is kept from run to run."""

import json
import os

import pytest

from attnbench.report.markdown import markdown
from attnbench.runner import compile_cache
from tests.helpers import tiny_run
from tests.results.made_up import planned

MODEL = """
import os, torch
from torch.nn.functional import scaled_dot_product_attention

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = torch.nn.Parameter(torch.randn(3, 1, 2, 16, 8))
        torch.backends.cuda.enable_flash_sdp(not os.path.exists(__file__ + ".math"))

    def forward(self, input_ids, labels):
        return scaled_dot_product_attention(*self.qkv)[0, 0, 0, 0]
"""


@pytest.fixture(autouse=True)
def _an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.mark.slow
def test_a_repeated_run_shows_the_cold_seconds_and_never_gets_another_kernels_graph(tmp_path):
    (tmp_path / "model.py").write_text(MODEL)

    def run(name):
        results = tiny_run(tmp_path / name, model=f"{tmp_path}/model.py:Model", compile="inductor", attention="as_is")
        assert results.cells[0].status == "ok", results.cells[0].reason
        return results

    cold, warm = run("cold"), run("warm")
    assert (cold.cells[0].compile.cached, warm.cells[0].compile.cached) == (False, True)
    assert warm.cells[0].compile.seconds == cold.cells[0].compile.seconds
    assert warm.cells[0].trials[0].step_ms != cold.cells[0].trials[0].step_ms
    assert "(cached)" in markdown([warm])
    (tmp_path / "model.py.math").touch()  # which no key can know of
    (cell,) = run("math").cells
    assert (warm.cells[0].kernel_family, cell.kernel_family, cell.compile.cached) == ("CPU flash", None, False)


def test_the_key_covers_the_cell_its_code_and_its_machine(monkeypatch):
    def entry(*overrides, **environment):
        results = planned({}, *overrides)
        return compile_cache.entry_of(results.cells[0], results.environment.model_copy(update=environment))

    found = [entry(), entry("precision=fp16"), entry("attention=sdpa_cudnn"), entry("model.layers=3"), entry("env.A=1")]
    found += [entry(sources={"plugin.py": "new"}), entry(versions={"torch": "2.12"}), entry(driver="1")]
    assert entry(git_commit="other") == found[0]
    monkeypatch.setenv("TORCHINDUCTOR_FREEZING", "1")
    assert len({*found, entry()}) == len(found) + 1


def stored(folder, name):
    (folder / "triton").mkdir(parents=True, exist_ok=True)
    (folder / "graph").write_bytes(bytes(range(256)) * 40)
    (folder / "triton/__grp__kernel.json").write_text(json.dumps({"cubin": str(folder / "triton/kernel.cubin")}))
    compile_cache.store(entry := compile_cache.cache_folder() / f"{name}.zip", folder, 7.5)
    return entry


def test_an_entry_moves_to_another_folder(tmp_path):
    assert compile_cache.restore(stored(tmp_path / "é", "a"), tmp_path / "new") == 7.5
    listing = json.loads((tmp_path / "new/triton/__grp__kernel.json").read_text())
    assert listing == {"cubin": str(tmp_path / "new/triton/kernel.cubin")}


@pytest.mark.parametrize("damage", [lambda x: x[:-30], lambda x: b"", lambda x: x[:5000] + b"\0\0" + x[5002:]])
def test_a_damaged_entry_leaves_nothing_behind(damage, tmp_path):
    entry = stored(tmp_path / "old", "a")
    entry.write_bytes(damage(entry.read_bytes()))
    assert compile_cache.restore(entry, tmp_path / "new") is None
    assert not (tmp_path / "new").exists()


def test_the_entries_that_were_used_longest_ago_go_first(tmp_path, monkeypatch):
    used, unused = stored(tmp_path / "old", "used"), stored(tmp_path / "old", "unused")
    for moment, entry in enumerate((used, unused)):
        os.utime(entry, (moment, moment))
    compile_cache.restore(used, tmp_path / "new")
    monkeypatch.setattr(compile_cache, "MAX_BYTES", 2.5 * used.stat().st_size)
    assert {stored(tmp_path / "old", "latest"), used} == set(compile_cache.entries())
