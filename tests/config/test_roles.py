"""A key's role on its field decides ids, groups, baselines, labels and what a script takes."""

import sys
from functools import partial

import pytest

from attnbench.cli.execute import _winner
from attnbench.config import roles
from attnbench.config.schema import CellConfig
from attnbench.errors import InputError
from attnbench.report.commands import exec_command
from attnbench.report.labels import cell_label, varying_keys
from attnbench.results import store
from tests import helpers
from tests.results.made_up import timed

cells_of = partial(helpers.cells_of, device="cuda")  # a run on CPU refuses TF32
SCRIPT = {"script": {"command": [sys.executable, "train.py"]}}


def labels(cells):
    keys = varying_keys(cell.config for cell in cells)
    return [cell_label(cell.config, keys) for cell in cells]


@pytest.mark.parametrize("source", [SCRIPT, {"model": "gpt2"}])
def test_rows_that_differ_in_env_share_a_group_and_a_baseline(source):
    cells = cells_of(source, "attention=sdpa,naive", "env.MODE=a,b")
    assert {(cell.group, cell.baseline) for cell in cells} == {(cells[0].group, cells[0].id)}


def test_a_script_takes_no_key_of_a_model_that_names_no_change():
    with pytest.raises(InputError, match=r"train\.clip: a script decides this itself"):
        cells_of(SCRIPT, "train.clip=2")


class TestAKeyThatNamesAChange:
    @pytest.mark.parametrize(
        ("overrides", "rows"),
        [
            ("attention=flex train.tf32=true", ["flex, TF32"]),
            ("attention=flex train.tf32=false,true", ["flex, no TF32", "flex, TF32"]),
            ("attention=as_is train.tf32=true", ["as_is, TF32"]),
            ("train.tf32=true", ["as_is, TF32"]),
            ("compile=eager,on compile.scope=block", ["as_is, no torch.compile", "as_is, torch.compile of each block"]),
            ("precision=bf16 train.fused_optimizer=true", ["as_is, fused Adam, bf16"]),
        ],
    )
    def test_gives_rows_that_are_compared_with_the_plain_script(self, overrides, rows):
        plain, flex = cells_of(SCRIPT, "attention=flex")
        cells = cells_of(SCRIPT, *overrides.split())
        assert labels(cells) == ["as_is", *rows]
        assert (cells[0].id, cells[0].search_is_due) == (plain.id, False)
        assert flex.id not in {cell.id for cell in cells}
        assert {(cell.group, cell.baseline) for cell in cells} == {(plain.group, plain.id)}
        assert [roles.is_unchanged(cell.config) for cell in cells] == [True] + [False] * len(rows)

    def test_can_be_in_the_baseline(self):
        cells = cells_of(SCRIPT, "attention=flex", "train.tf32=false,true", "baseline.train.tf32=true")
        assert {cell.baseline for cell in cells} == {cells[-1].id}

    @pytest.mark.parametrize("value", [False, True])
    def test_is_stored_only_where_it_is_set(self, value):
        plain, changed = (cell.config for cell in cells_of(SCRIPT, "attention=flex", f"train.tf32={value}"))
        assert list(plain.model_dump()) == ["script", "vars", "attention", "options", "env"]
        assert changed.model_dump()["train"] == {"tf32": value}
        stored = CellConfig.model_validate_json(changed.model_dump_json())
        assert (roles.changes_in(plain), roles.changes_in(stored)) == (["backend"], ["tf32", "backend"])
        assert roles.settings_of_changes(stored, ["tf32"]) == {"train": {"tf32": value}}
        assert roles.settings_of_the_start(stored) == roles.settings_of_the_start(plain)
        again = CellConfig.model_validate(roles.settings_of_the_start(plain) | roles.settings_of_changes(stored))
        assert again.model_dump() == changed.model_dump()

    def test_is_part_of_the_winner_that_exec_finds(self, tmp_path):
        results = timed(lambda config: 9 if config.train.tf32 else 1, SCRIPT, "attention=as_is", "train.tf32=true")
        store.save(results, tmp_path)
        winner = _winner(store.load(tmp_path), SCRIPT["script"]["command"], "runs/train")
        assert roles.settings_of_changes(winner.config) == {
            "train": {"tf32": True},
            "attention": "as_is",
            "options": {},
        }
        assert exec_command(results, winner).startswith("attnbench exec ")

    def test_leaves_the_rest_of_its_section_refused(self):
        with pytest.raises(InputError, match=r"train\.lr: a script decides this itself"):
            cells_of(SCRIPT, "train.tf32=true", "train.lr=0.1")

    def test_still_parts_the_groups_of_a_model(self):
        cells = cells_of({"model": "gpt2", "precision": "fp32"}, "train.tf32=false,true")
        assert len({cell.group for cell in cells}) == 2
