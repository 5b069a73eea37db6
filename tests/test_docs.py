import re
import runpy
import shlex
import shutil
from types import SimpleNamespace

import pytest

from attnbench.config.experiment import Experiment
from attnbench.errors import InputError
from attnbench.results import store
from attnbench.results.record import Compile, Finding, Results
from tests.helpers import ROOT
from tests.results.made_up import timed

FIGURES = SimpleNamespace(**runpy.run_path(str(ROOT / "docs/figures.py")))
each_page = pytest.mark.parametrize("page", FIGURES.PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def test_the_table_of_backends_is_current():
    page = runpy.run_path(str(ROOT / "docs/backends_table.py"))["current_page"]()
    assert page == (ROOT / "docs/backends.md").read_text(encoding="utf-8"), "run: python docs/backends_table.py"


@each_page
def test_tables_are_those_of_the_stored_results(page):
    assert FIGURES.current(page) == page.read_text(encoding="utf-8"), "run: python docs/figures.py"


def test_a_table_that_was_edited_is_noticed(tmp_path):
    text = (ROOT / "docs/reports.md").read_text(encoding="utf-8")
    (tmp_path / "page.md").write_text(edited := text.replace("× slower |", "× faster |"), encoding="utf-8")
    assert FIGURES.current(tmp_path / "page.md") == text != edited


def test_a_region_leaves_out_the_columns_that_it_names(tmp_path):
    (page := tmp_path / "page.md").write_text("<!-- stored: llama; without tok/s, MFU, J/token -->\n<!-- end -->")
    assert "| attention | it/s | vs baseline | memory | watts |\n" in FIGURES.current(page)
    page.write_text("<!-- stored: llama; without volts -->\n<!-- end -->")
    with pytest.raises(InputError, match="no column volts"):
        FIGURES.current(page)


def test_the_table_of_gains_gives_the_recommended_rows_ratio():
    last = FIGURES.gains(store.load(FIGURES.STORED / "nanogpt.json"), names=["nanogpt"]).splitlines()[-1]
    assert last == "| nanoGPT | NVIDIA H200 | 1.01× |  | 11.5 GiB | 2.8 min |"


def test_a_table_is_the_ranking_without_its_recommendation():
    results = timed({"a": 10, "b": 20})
    assert FIGURES.ranking(results).removeprefix(FIGURES.table(results)).startswith("\nUse b")


@each_page
def test_no_table_of_speeds_is_written_by_hand(page):
    by_hand = FIGURES._REGION.sub("", page.read_text(encoding="utf-8"))
    assert not re.findall(r"^\|.*\| [\d.]+ ± [\d.]+.*", by_hand, re.MULTILINE)


@pytest.mark.parametrize("file", sorted(FIGURES.STORED.glob("*.json")), ids=lambda file: file.name)
def test_stored_results_are_whole_and_name_no_machine(file):
    results = store.load(file)
    assert not FIGURES.objections(results)
    assert Results.model_validate_json(FIGURES.without_the_machine(results)) == results


def test_the_versions_that_the_results_page_lists_hold_for_every_gpu_run():
    listed = store.load(FIGURES.STORED / "nanogpt.json").environment
    for environment in (store.load(file).environment for file in FIGURES.STORED.glob("*.json")):
        if environment.device.type == "cuda":
            assert environment.versions.items() <= listed.versions.items()
            assert (environment.device.name, environment.driver) == (listed.device.name, listed.driver)


def test_the_table_of_winners_gives_multiples_of_the_fastest_time():
    config = {"model": None, "op": {"heads": 4}, "data": {"batch_size": 2, "seq_len": 64}}
    runs = timed({"a": 100, "b": 200, "c": 199, "d": ("unsupported", "")}, config), timed({"d": 50}, config)
    assert FIGURES.winners(*runs).splitlines()[-2:] == [
        "|  | 2 × 64 | 4 × 64 | 2.00× | **5.00 ms** | **1.01×** |  |",
        "|  | 2 × 64 | 4 × 64 |  |  |  | **20.0 ms** |",
    ]


def test_the_table_of_what_compiles_tells_the_outcomes_apart():
    failures = {("a", "t5"): "unsupported", ("b", "t5"): "compile_failed"}
    failures |= {("d", model): "unsupported" for model in ("gpt2", "t5")}
    sweep = {"model.name": ["gpt2", "t5"], "attention": ["a", "b", "c", "d"]}
    results = timed(
        lambda cell: (failures[key], "") if (key := (cell.attention, cell.model.name)) in failures else 10,
        {"sweep": sweep, "compile": "reduce-overhead"},
    )
    for cell in results.cells:
        whole, replayed = cell.config.model.name == "gpt2", cell.config.attention != "b"
        cell.compile = Compile(seconds=1, graph_breaks=not whole, recompiles=0, fullgraph=whole, cuda_graphs=replayed)
    assert FIGURES.compiles(results).splitlines()[-5:] == [
        "| attention | gpt2 | t5 |",
        "|---|---|---|",
        "| a | yes |  |",
        "| b | no CUDA graphs | compile_failed |",
        "| c | yes | no |",
    ]


def test_the_compile_matrix_is_stored_with_one_trial_and_its_speeds_are_not_shown(tmp_path, monkeypatch):
    results = timed({"a": 10, "b": 20})
    results.cells[0].trials.pop()
    assert FIGURES.objections(results)
    results.name = Experiment(ROOT / "benchmarks/compile_matrix.yaml").name
    assert not FIGURES.objections(results)
    monkeypatch.setitem(FIGURES.current.__globals__, "STORED", tmp_path)
    (tmp_path / "matrix.json").write_text(FIGURES.without_the_machine(results), encoding="utf-8")
    (page := tmp_path / "page.md").write_text("<!-- compiles: matrix -->\n<!-- end -->")
    assert "| attention | gpt2 |" in FIGURES.current(page)
    page.write_text("<!-- headline: matrix -->\n<!-- end -->")
    with pytest.raises(InputError, match="rank nothing"):
        FIGURES.current(page)


def test_a_part_that_is_whole_can_be_stored_alone():
    config = {"parts": {"good": {"attention": "a"}, "bad": {"attention": "b", "data": {"seq_len": 8}}}}
    results = timed(lambda cell: 10 if cell.attention == "a" else ("pending", ""), config)
    assert FIGURES.objections(results)
    assert not FIGURES.objections(part := FIGURES.only_the_part(results, "good"))
    assert "| a " in FIGURES.ranking(part)
    with pytest.raises(InputError, match="no part other"):
        FIGURES.only_the_part(results, "other")


def test_a_run_on_cpu_does_not_replace_a_gpus_of_that_name(tmp_path):
    for name in ("gpt2", "new"):
        (tmp_path / name).mkdir()
        shutil.copy(FIGURES.STORED / "train.json", tmp_path / name / "results.json")
    assert FIGURES.to_store(tmp_path / "new", None)[0] == FIGURES.STORED / "new.json"
    with pytest.raises(InputError, match="would replace a run on NVIDIA"):
        FIGURES.to_store(tmp_path / "gpt2", None)
    with pytest.raises(InputError, match="not a run's folder"):
        FIGURES.to_store(tmp_path / "new/results.json", None)


def test_what_is_not_published():
    speeds = {"as_is": 10, "b": 20, "c": ("pending", ""), "d": ("crashed", "")}
    results = timed(speeds, {"script": {"command": ["/bin/sh", "x/t.sh"]}})
    results.cells[0].trials.pop()
    results.cells[1].findings.append(Finding(kind="launch_bound", message="at /home/me/model.py:3, 5 it/s"))
    assert len(FIGURES.objections(results)) == 4
    results.cells[1].builds_on = results.cells[0].id  # as in a search
    assert len(FIGURES.objections(results)) == 3
    cell = Results.model_validate_json(FIGURES.without_the_machine(results)).cells[1]
    assert (cell.config.script.command, cell.findings[-1].message) == (("sh", "x/t.sh"), "at model.py:3, 5 it/s")


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere_and_commands_are_accepted(page, monkeypatch):
    text = page.read_text(encoding="utf-8")
    assert text.startswith("# ")
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    monkeypatch.chdir(ROOT)
    for command in re.findall(r"^attnbench (?:run|fit) (.+)$", text.replace("\\\n", ""), re.MULTILINE):
        ours, _, script = command.removeprefix("-- ").rpartition(" -- ") if "-- " in command else (command, "", "")
        words = shlex.split(f" {ours}".partition(" --")[0], comments=True)
        config = None if script and (not words or "=" in words[0]) else words.pop(0)
        if "runs/" not in ours.partition(" --")[0]:
            Experiment(config, words, shlex.split(script, comments=True))
