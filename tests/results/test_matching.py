"""Which cells of two runs are the same cell."""

from pathlib import Path

from attnbench.config.schema import TrainSettings
from attnbench.results import store
from attnbench.results.matching import same_cells
from tests.results.made_up import planned

RELEASED = Path(__file__).parents[1] / "promises"


def matches(old, new):
    return sum(len(same) == 2 for same in same_cells([old, new]))


def test_a_changed_default_gives_another_cell_and_the_old_value_gives_the_same():
    old = planned({"model": "gpt2"})
    (cell,) = old.cells
    cell.config = cell.config.model_copy(update={"train": TrainSettings(lr=0.5)})  # as if that had been the default
    assert matches(old, planned({"model": "gpt2"})) == 0
    assert matches(old, planned({"model": "gpt2"}, "train.lr=0.5")) == 1


def test_paths_count_from_the_configs_folder(tmp_path):
    def run(project, corpus):
        (folder := tmp_path / project / corpus).mkdir(parents=True)
        (file := folder.with_suffix(".yaml")).write_text(f"model: gpt2\ndata: {{name: text, path: {corpus}}}")
        return planned(str(file))

    first = run("here", "books")
    assert matches(first, run("moved", "books")) == 1
    assert matches(first, run("here", "news")) == 0


def test_a_stored_cell_with_tiles_matches_one_with_those_options():
    for release in ("391f2f3", "adceae0"):
        old, config = store.load(RELEASED / release / "run.json"), str(RELEASED / release / "run.yaml")
        assert matches(old, planned(config, "part=video", "precision=fp32")) == 1
        assert matches(old, planned(config, "part=video", "precision=fp32", "options.kv_tile=[4,4,4]")) == 0
