"""Runs that are cut off, resumed, split, or short of time or disk."""

import errno
import os
from collections import namedtuple

import pytest

from attnbench.errors import InputError
from attnbench.results import store
from attnbench.results.record import Shard
from attnbench.results.shards import cells_of_shard, merged
from attnbench.runner import run as runner
from attnbench.runner.folder import RunFolder
from tests.helpers import QUICK, cells_of, tiny_run

pytestmark = pytest.mark.slow

PLUGIN = """
import helper
from attnbench.attention import register
register("mine", supports={"causal"})(helper.attend)
"""
HELPER = """
import torch
def attend(q, k, v, plan):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
"""


def test_another_setup_is_never_mixed_in(tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    (tmp_path / "helper.py").write_text(HELPER)
    config, out = {"plugins": [tmp_path / "plugin.py"], "attention": "mine"}, tmp_path / "run"
    first = tiny_run(out, **config)
    assert tiny_run(out, **config).cells == first.cells
    before, survey = (out / "results.json").read_bytes(), runner.survey

    def refused(message, **changes):
        with pytest.raises(InputError, match=f"cannot resume .*{message}"):
            tiny_run(out, **config | changes)
        assert (out / "results.json").read_bytes() == before

    def on_a_machine_where(change):
        def changed(*arguments):
            change((found := survey(*arguments)).environment)
            return found

        monkeypatch.setattr(runner, "survey", changed)

    refused("the config differs", train={"seed": 1})
    refused("the config differs", measure=QUICK | {"min_steps": 3})
    on_a_machine_where(lambda environment: environment.versions.update(torch="9.0"))
    refused("torch was .* and is 9.0")
    on_a_machine_where(lambda environment: setattr(environment.device, "name", "another"))
    refused("another device")
    on_a_machine_where(lambda environment: setattr(environment.device, "threads", 99))
    refused(r"the number of threads was \d+ and is 99")
    monkeypatch.undo()
    for name in ("helper.py", "plugin.py"):
        (tmp_path / name).write_text((tmp_path / name).read_text() + "\n# changed")
        refused(f"{name} has changed")


def test_a_folder_that_cannot_be_used_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.delattr(runner, "survey")
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(InputError, match="holds other files"):
        tiny_run(tmp_path)
    with pytest.raises(InputError, match=r"cannot write to .*Not a directory"):
        tiny_run(tmp_path / "thesis.tex/run")
    with RunFolder(tmp_path / "busy").held(), pytest.raises(InputError, match="another run is writing"):
        tiny_run(tmp_path / "busy")
    monkeypatch.setattr("shutil.disk_usage", lambda path: namedtuple("usage", "free")(1 << 20))
    with pytest.raises(InputError, match="only 1 MiB free"):
        tiny_run(tmp_path / "new")
    assert (tmp_path / "thesis.tex").read_text() == "mine"


def test_a_disk_that_fills_up_keeps_what_was_saved(tmp_path, monkeypatch):
    saves = []

    def fsync(descriptor):
        if len(saves) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        saves.append(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(InputError, match="No space left on device"):
        tiny_run(tmp_path)
    assert store.load(tmp_path).cells[0].check
    monkeypatch.undo()
    assert tiny_run(tmp_path).cells[0].status == "ok"


def test_on_a_budget_first_trials_come_first_and_the_rest_is_pending(tmp_path, monkeypatch):
    sweep, measure = {"attention": ["sdpa", "naive", "sdpa_math"]}, QUICK | {"trials": 3, "budget": "10m"}
    monkeypatch.setattr(runner.RunState, "capacity", 1)

    def cells_after(trials):
        spent = property(lambda run: sum(len(cell.trials) for cell in run.results.cells) >= trials)
        monkeypatch.setattr(runner.RunState, "out_of_time", spent)
        return tiny_run(tmp_path, sweep=sweep, measure=measure).cells

    assert [(cell.status, len(cell.trials)) for cell in cells_after(2)] == [("ok", 1), ("ok", 1), ("pending", 0)]
    assert [len(cell.trials) for cell in cells_after(3)] == [1, 1, 1]


def test_a_budget_that_is_spent_starts_nothing(tmp_path):
    (cell,) = tiny_run(tmp_path, measure=QUICK | {"budget": "0.001ms"}).cells
    assert cell.status == "pending"


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("config", ["gpt2", "video", "operator"])
def test_shards_cover_the_run_and_keep_their_baselines(config, count):
    cells = cells_of(config, device="cuda")
    shards = [cells_of_shard(cells, Shard(index=index + 1, count=count)) for index in range(count)]
    assert {cell.id for shard in shards for cell in shard} == {cell.id for cell in cells}
    assert all({cell.baseline for cell in shard} <= {cell.id for cell in shard} for shard in shards)
    assert sum(cell.id != cell.baseline for shard in shards for cell in shard) == sum(c.id != c.baseline for c in cells)


def test_merged_shards_hold_each_cell_once(tmp_path):
    sweep = {"attention": ["sdpa", "naive", "sdpa_math"]}
    parts = [tiny_run(tmp_path / str(n), Shard(index=n, count=2), sweep=sweep) for n in (1, 2)]
    (whole,) = merged(parts)
    assert [(cell.config.attention, cell.status) for cell in whole.cells] == [
        (name, "ok") for name in sweep["attention"]
    ]
    assert whole.cells[2].vs_baseline == parts[1].cells[1].vs_baseline
    parts[1].environment.versions["torch"] = "9.0"
    assert len(merged(parts)) == 2
