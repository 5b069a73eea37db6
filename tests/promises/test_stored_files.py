"""What a release stored opens whole."""

import csv
import io
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import attnbench
from attnbench.cli import main
from attnbench.config.schema import CellConfig
from attnbench.fit import checkpoint

HERE = Path(__file__).parent
# Each stored file, with some of what its pages must say.
SAID = {
    "391f2f3/run": ["sdpa (CPU flash)", "69.7", "Use sdpa, eager.", "attnbench fit run.yaml part=gpt2 attention=sdpa"],
    "391f2f3/fit": ["2.7571"],
    "adceae0/run": ["sdpa (CPU flash)", "attnbench fit run.yaml part=gpt2"],
    "adceae0/script": ["as_is (CPU flash)", "389", "attnbench exec script -- python train.py 32", "log.txt"],
    "adceae0/fit": ["2.7343"],
}


def stored(name):
    return json.loads((HERE / f"{name}.json").read_text(encoding="utf-8"))


def with_tiles_moved(name):
    """The stored results, with the one difference that opening them makes."""
    results = stored(name)
    for config in (cell["config"] for cell in results["cells"]):
        if shape := config.pop("tiles", {}).get("kv"):
            config["options"] = {"kv_tile": shape}
    return results


def printed(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as ended:
        main(list(map(str, arguments)))
    out, errors = capsys.readouterr()
    assert ended.value.code == status, errors
    return out


def leaves(value, path=()):
    """Each value with its path. An empty list or mapping is a value too."""
    if not value or not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, (*path, key))


@pytest.mark.parametrize("name", SAID)
def test_results_as_json_keep_every_key_and_value(name, capsys):
    now = dict(leaves(json.loads(printed(capsys, "report", HERE / f"{name}.json", "--format", "json"))))
    assert {path: value for path, value in leaves(with_tiles_moved(name)) if now.get(path, "absent") != value} == {}


@pytest.mark.parametrize("name", SAID)
def test_results_open_in_every_other_format(name, capsys, tmp_path):
    file, cells = shutil.copy(HERE / f"{name}.json", tmp_path / "results.json"), stored(name)["cells"]
    rows = list(csv.DictReader(io.StringIO(printed(capsys, "report", tmp_path, "--format", "csv"))))
    assert [(row["id"], row["status"]) for row in rows] == [(cell["id"], cell["status"]) for cell in cells]
    assert float(rows[0]["it_per_s"]) == cells[0]["metrics"]["it_per_s"]
    assert [row["id"] for row in attnbench.load(file).rows()] == [cell["id"] for cell in cells]

    printed(capsys, "report", tmp_path)
    pages = (tmp_path / "report.html").read_text(encoding="utf-8"), printed(capsys, "report", file, "--format", "md")
    for page in pages:
        assert [text for text in SAID[name] if text not in page] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SAID if "fit" not in name])
def test_a_new_run_has_the_same_cells_and_fields_and_compare_matches_them(name, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # for the script's `python`
    printed(capsys, "run", HERE / f"{name}.yaml", "measure.trials=1", "--out", tmp_path)
    old, new = with_tiles_moved(name), json.loads((tmp_path / "results.json").read_text(encoding="utf-8"))
    for before, after in zip(old["cells"], new["cells"], strict=True):
        same = ["group"] if "kv_tile" in after["config"]["options"] else ["id", "group", "baseline"]
        assert [before[key] for key in same] == [after[key] for key in same]

    def fields(results):
        """Lists and free mappings, whose contents depend on the machine and the moment, count as one field."""
        ends = {"findings", "host_syncs", "versions", "sources", "step_ms", "ci", "it_per_s_ci", "breaks"}
        ends |= {"timeline", "standings", "files_made"}
        for path, _ in leaves(results):
            names = [name for name in path if isinstance(name, str)]
            depth = next((n + 1 for n, name in enumerate(names) if name in ends), len(names))
            yield from (".".join(names[: n + 1]) for n in range(depth))

    if video := old["config"].get("parts", {}).get("video"):  # the config as it was written, before its upgrade step
        video["options"] = {"kv_tile": video.pop("tiles")["kv"]}
    assert set(fields(old)) - set(fields(new)) == set()
    assert f"in {len(old['cells'])} cells" in printed(capsys, "compare", HERE / f"{name}.json", tmp_path)


@pytest.mark.parametrize("release", ["391f2f3", "adceae0"])
def test_a_checkpoint_opens_with_a_config_of_today(release):
    assert CellConfig.model_validate(checkpoint.load(HERE / release / "checkpoint.pt")["config"]).train.steps == 6


@pytest.mark.slow
@pytest.mark.parametrize("release", ["391f2f3", "adceae0"])
def test_a_checkpoint_resumes_to_the_losses_of_the_unbroken_training(release, capsys, tmp_path):
    """The last two steps need its weights, optimizer, data position and random state."""
    printed(
        capsys,
        "fit",
        HERE / release / "fit.yaml",
        f"train.resume={HERE / release / 'checkpoint.pt'}",
        "--out",
        tmp_path,
    )
    (before,), (after,) = stored(f"{release}/fit")["cells"], attnbench.load(tmp_path).cells
    for curve in ("curve", "validation"):
        losses = {point.step: point.loss for point in getattr(after.fit, curve)}
        assert losses == pytest.approx({point["step"]: point["loss"] for point in before["fit"][curve]}, rel=1e-5)
    assert not [note for note in after.notes if note.startswith("train.resume")]


@pytest.mark.slow
@pytest.mark.parametrize("release", [pytest.param("391f2f3", marks=pytest.mark.extended), "adceae0"])
def test_an_unfinished_run_resumes_and_its_trials_are_kept_apart(release, capsys, tmp_path):
    config, old = HERE / release / "run.yaml", stored(f"{release}/run")
    arguments = ("run", config, "part=gpt2", "measure.trials=1", "--out")
    printed(capsys, *arguments, tmp_path / "new")
    # As the release would have left it on this machine, with one row still to be timed.
    here = json.loads((tmp_path / "new/results.json").read_bytes())
    ours = {"attnbench": old["environment"]["sources"]["attnbench"]}
    old["environment"] = here["environment"] | {"sources": here["environment"]["sources"] | ours}
    old["cells"] = [cell for cell in old["cells"] if cell["id"] in {new["id"] for new in here["cells"]}]
    old["measure"]["trials"], old["standings"] = 1, None
    old["cells"][-1] |= {"status": "pending", "trials": [], "metrics": None}
    (tmp_path / "results.json").write_text(json.dumps(old))

    printed(capsys, *arguments, tmp_path)
    (kept,) = tmp_path.glob("results-*.json")
    before, after = attnbench.load(kept).cells, attnbench.load(tmp_path).cells
    assert [trial.step_ms for trial in before[0].trials] == [x["step_ms"] for x in old["cells"][0]["trials"]] != []
    assert [(cell.id, cell.status) for cell in after] == [(cell["id"], cell["status"]) for cell in here["cells"]]
    assert after[0].trials[0].step_ms != before[0].trials[0].step_ms
