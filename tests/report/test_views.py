"""Markdown, CSV, JSON and the terminal, and what holds for all views."""

import csv
import io
import json
import re
import shlex
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from attnbench.errors import InputError
from attnbench.report.advice import next_steps
from attnbench.report.flat import as_csv
from attnbench.report.html import charts
from attnbench.report.html.charts import _rivals_together
from attnbench.report.html.page import render
from attnbench.report.html.palette import looks
from attnbench.report.markdown import markdown
from attnbench.report.progress import Progress
from attnbench.report.sheets import sheets
from attnbench.report.table import tables, versus
from attnbench.report.terminal import print_results
from attnbench.results import store
from attnbench.results.record import SCHEMA_VERSION, Check, Comparison, Fit, Point, Profile
from attnbench.results.summary import summarise
from tests.results.made_up import HOSTILE, hostile, timed

SCHEMA_1 = Path(__file__).parent.parent / "results/schema-1.json"


def test_markdown_keeps_text_as_text():
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = [child for token in parser.parse(markdown([hostile()])) for child in token.children or [token]]
    assert not {"html_inline", "html_block", "link_open", "image", "code_inline", "em_open", "s_open"} & {
        t.type for t in tokens
    }
    assert any(HOSTILE.split("\n")[0] in token.content.replace("\u200b", "") for token in tokens)
    assert "| sdpa_flash (noisy) |" in markdown([hostile()])


def test_csv_holds_every_cell_and_no_formula():
    rows = list(csv.DictReader(io.StringIO(as_csv([hostile()]))))
    assert [row["status"] for row in rows] == ["ok", "ok", "crashed"]
    assert (float(rows[1]["ratio"]), rows[1]["data.seq_len"]) == (pytest.approx(2), "1024")
    assert not [text for row in rows for text in row.values() if text.lstrip().startswith(("=", "+", "-", "@"))]


def test_the_terminal_obeys_nothing_in_a_text():
    console = Console(file=io.StringIO(), width=400)
    print_results(console, hostile())
    assert "[red]x[/red]" in console.file.getvalue()
    assert "\x1b" not in console.file.getvalue()


def test_several_runs_stand_side_by_side():
    old, new = timed({"a": 10, "b": 20}), timed({"a": 30, "b": ("oom", "full")})
    new.environment.versions["torch"] = "2.13.0"
    text = markdown([old, new])
    assert "| cell | made-up, torch 2.11.0 | made-up, torch 2.13.0 |" in text
    assert "| b, eager | 164k | oom |" in text


def test_a_run_that_was_stopped_says_why_a_clear_lead_has_no_verdict():
    results = timed({"a": 10, "b": 20, "c": ("oom", "full")})
    assert "unfinished" not in markdown([results])
    results.cells[1].trials.pop()
    summarise(results)
    assert results.cells[1].vs_baseline.verdict == "undecided"
    assert "a verdict needs 3 trials, which 1 row did not get" in markdown([results])
    results.kind = "fit"
    assert "unfinished" not in markdown([results])


def test_a_file_of_schema_1_opens_whole_and_renders():
    results, raw = store.load(SCHEMA_1), json.loads(SCHEMA_1.read_text(encoding="utf-8"))

    def within(stored, loaded):
        if isinstance(stored, dict):
            return all(within(value, loaded[key]) for key, value in stored.items())
        return (
            len(stored) == len(loaded) and all(map(within, stored, loaded))
            if isinstance(stored, list)
            else stored == loaded
        )

    assert raw["schema_version"] == 1
    assert within(raw, results.model_dump(mode="json"))
    assert all(results.cells[0].config.attention in view([results]) for view in (markdown, as_csv, render))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f'{{"schema_version": {SCHEMA_VERSION + 1}}}',
            f"has schema {SCHEMA_VERSION + 1}, and this attnbench reads up to",
        ),
        ('{"schema_version": 1}', "is damaged at name"),
        ("[1]", "is no attnbench results file"),
        ('{"schema_version": 1, "na', "is not valid JSON"),
        ("[" * 100_000, "is not valid JSON"),
    ],
    ids=["newer", "damaged", "foreign", "cut off", "deep"],
)
def test_a_file_that_cannot_be_read_is_refused_by_name(text, message, tmp_path):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(InputError, match=message):
        store.load(tmp_path)


def test_opening_results_runs_none_of_the_code_that_they_name(tmp_path):
    (tmp_path / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    store.save(timed({"a": 1}, {"model": f"{tmp_path}/mine.py:build", "plugins": [tmp_path / "mine.py"]}), tmp_path)
    assert "mine.py:build" in render([store.load(tmp_path)])
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.extended
def test_ten_times_the_cells_take_at_most_twelve_times_as_long(tmp_path, record_property):
    def seconds(lengths):
        start = time.process_time()
        sweep = {"attention": list("abcdefghij"), "data.seq_len": list(range(64, 64 + lengths))}
        results = timed(lambda cell: 1 + ord(cell.attention), {"sweep": sweep})
        summarise(results)
        store.save(results, tmp_path)
        for view in (markdown, as_csv, render):
            view([store.load(tmp_path)])
        return time.process_time() - start

    seconds(2)
    record_property("ratio", ratio := seconds(100) / seconds(10))
    assert ratio <= 12


def test_a_profile_shows_the_kernels_gain_beside_the_models():
    results = timed({"a": 10, "b": 11})
    for cell, ms in zip(results.cells, (10, 5), strict=True):
        cell.profile = Profile(phases_ms={"forward": 90}, launches=9, attention_forward_ms=ms, attention_backward_ms=ms)
    summarise(results)
    assert "| 11% | 2.00× | 1.10× |" in markdown([results])


def test_the_loss_chart_is_scaled_to_what_follows_the_first_fall():
    results = timed({"sdpa": 10})
    losses = [100.0] * 10 + [2.9, 1.9] * 45 + [2.7, 1.7] * 50
    curve = [Point(step=step, seconds=step / 10, loss=loss) for step, loss in enumerate(losses, 1)]
    results.cells[0].fit = Fit(steps=len(curve), curve=curve, validation=[])
    for chart in charts.losses(results, looks(["sdpa"])):
        ticks = [float(text) for text in re.findall(r">(\d+\.\d\d)</text>", chart.svg)]
        assert 2.1 < min(ticks) < max(ticks) < 2.6


def test_a_title_names_every_part_of_its_rows_and_no_lengths_for_whole_rows():
    documents = {"data": {"lengths": [100, 28], "seq_len": 128}, "sweep": {"data.batching": ["fixed", "packed"]}}
    compiled = {"data": {"seq_len": 128}, "compile": "inductor"}
    whole, packed = tables(timed(lambda cell: 10, {"parts": {"documents": documents, "compiled": compiled}}))
    assert whole.title.startswith("documents, compiled: gpt2-small · 8 × 128 tokens")
    assert packed.title.startswith("documents: gpt2-small · data.lengths=[100,28] · 8 × 128 tokens")


@pytest.mark.parametrize(
    ("config", "heading", "column", "names"),
    [
        (
            {"data": {"lengths": [100, 28], "seq_len": 128}, "sweep": {"data.batching": ["fixed", "packed"]}},
            "lengths",
            ["", "[100,28]"],
            ["batching=fixed", "batching=packed, lengths=[100,28]"],
        ),
        (
            {"sweep": {"compile.mode": ["eager", "inductor"], "compile.fullgraph": [False, True]}},
            "fullgraph",
            ["", "false", "true"],
            [""],
        ),
        (
            {"script": {"command": ["python", "t.py", "{x}"]}, "attention": "as_is", "sweep": {"vars.x": ["", "-c"]}},
            "x",
            ['""', "-c"],
            ['x=""', "x=-c"],
        ),
    ],
)
def test_a_setting_is_blank_only_where_it_has_no_effect(config, heading, column, names):
    (sheet,) = sheets(timed(lambda cell: 10, config))
    assert sorted(row.labels[sheet.table.label_headings.index(heading)] for row in sheet.table.rows) == column
    assert [name for name, _ in sheet.groups] == names


def test_a_failed_row_is_named_without_its_blank_settings():
    config = {"sweep": {"compile.mode": ["eager", "inductor"], "compile.fullgraph": [False, True]}}
    results = timed(lambda cell: 10 if cell.compile.enabled else ("oom", "too large"), config)
    assert "- sdpa, eager: oom: too large" in markdown([results]).splitlines()
    assert ">sdpa, eager<" in render([results])


def test_only_what_did_not_run_is_called_not_measured():
    results = timed({"sdpa": 10, "my_wrapper": 12, "flash_attn_4": ("missing", "not installed")})
    for cell in results.cells[:2]:
        cell.rivals = {"flash_attn_3": ["flash-attn 3"], "flash_attn_4": ["flash-attn 4"]}
    assert "Not measured: flash_attn_4 (missing), flash_attn_3 (not in this run)." in markdown([results]).replace(
        "\\", ""
    )
    results.cells[1].profile = Profile(phases_ms={"forward": 1.0}, kernel_families=["cuDNN", "flash-attn 3"])
    assert "Not measured: flash_attn_4 (missing)." in markdown([results]).replace("\\", "")


@pytest.mark.parametrize(("runner_up", "chosen"), [(99.5, "sound"), (90, "brittle")])
def test_a_row_that_ties_with_a_fragile_one_is_recommended_first(runner_up, chosen):
    results = timed({"brittle": 100, "sound": runner_up})
    results.cells[0].check = Check(operator=0.3, model=0.2, fragile=["with all scores near -128, it gives NaN"])
    summarise(results)
    text = markdown([results])
    assert f"Use {chosen}, eager." in text
    assert f"attention={chosen}" in text
    assert "brittle (fragile)" in text.replace("\\", "")
    assert [finding.kind for finding in results.cells[0].findings] == ["fragile"]


def printed(results):
    console = Console(file=io.StringIO(), width=80)
    print_results(console, results, ["Report: runs/made-up/report.html"])
    return console.file.getvalue()


def test_the_terminal_fits_80_columns_and_ends_with_a_command_that_can_be_copied():
    results = timed(lambda cell: 10 + len(cell.attention) + 5 * cell.compile.enabled, {"extends": "gpt2"})
    results.invocation.overrides = ["env.NOTE='a b'", "data.seq_len=1024", "model.layers=12", "model.heads=12"]
    text = printed(results)
    assert max(map(len, text.splitlines())) <= 80
    advice, _, command = text.partition("To train with it:\n")
    assert advice.splitlines()[-1].startswith("Use sdpa_efficient, inductor.")
    ((_, whole, _),) = next_steps(results)[results.cells[0].group]
    assert shlex.split(command.replace("\\\n", "")) == shlex.split(whole)


@pytest.mark.parametrize(
    ("config", "heading"),
    [
        ({"sweep": {"data.seq_len": [64, 128, 256]}}, "seq_len attention it/s tok/s memory"),
        ({"parts": {"a": {"model.layers": 1}, "b": {"model.layers": 2}}}, "part attention it/s tok/s memory"),
        (
            {"sweep": {"data.seq_len": [64, 128], "attention": ["a", "b"]}},
            "seq_len attention it/s vs baseline tok/s memory",
        ),
    ],
)
def test_a_sweep_is_one_table_without_columns_that_say_nothing(config, heading):
    results = timed(lambda cell: 10, config)
    assert [" ".join(line.split()) for line in printed(results).splitlines() if "it/s" in line] == [heading]
    assert markdown([results]).count("| it/s |") == render([results]).count('class="ranking"') == 1


@pytest.mark.parametrize(
    ("interval", "words"),
    [
        ((0.978, 0.99), "1.0 to 2.2% slower"),
        ((1.005, 1.03), "0.5 to 3.0% faster"),
        ((0.9, 1.2), "unclear, -10 to +20%"),
        ((0.97, 26), "unclear, 0.97× or more"),
    ],
)
def test_without_a_verdict_it_says_what_is_known(interval, words):
    assert versus(Comparison(ratio=1, ci=interval, verdict="undecided", cell="")) == words


@pytest.mark.parametrize(
    ("speeds", "advice", "command"),
    [
        (11, "Use flex.", "attnbench exec"),
        ([10.19, 10.2, 10.18], "Use flex.", "attnbench exec"),  # surely faster, though perhaps by under 2%
        (10.1, "Use as_is. About as fast, as far as this run can tell: flex.", "python train.py"),
        ([9, 11, 12], "Use as_is. About as fast", "python train.py"),
        (
            [20],
            "Fastest so far: flex. That is no verdict; finish the run for one. Until then, keep as_is.",
            "python",
        ),
    ],
)
def test_the_script_stays_as_it_is_unless_a_row_is_shown_to_be_faster(speeds, advice, command):
    own = [10] if speeds == [20] else 10
    results = timed({"as_is": own, "flex": speeds}, {"script": {"command": ["python", "train.py"]}})
    assert advice in markdown([results])
    assert next_steps(results)[results.cells[0].group][0].code.startswith(command)


def test_one_scattered_row_does_not_hide_that_another_is_faster():
    speeds = {"as_is": 10, "flex": [8, 13, 22], "sdpa_flash": 11}
    results = timed(speeds, {"script": {"command": ["python", "train.py"]}})
    assert results.cells[2].vs_baseline.verdict == "faster"
    assert "Use sdpa_flash." in markdown([results])


def test_the_time_left_leaves_out_the_wait_for_the_first_result(monkeypatch):
    now, console = [0], Console(file=io.StringIO(), width=200)
    monkeypatch.setattr("attnbench.report.progress.time", SimpleNamespace(monotonic=lambda: now[0]))
    progress, cells = Progress(console), timed({"a": 10}).cells
    progress.planned(cells)
    progress.stage("Timing", 12)
    for now[0] in (40, 41, 42, 43):
        progress.finished(cells[0], "10 it/s")
    assert re.findall(r"about (\d+) s left", console.file.getvalue()) == ["9", "8"]


@pytest.mark.extended
def test_a_large_sweep_ends_with_a_short_answer_and_breaks_no_word():
    def speed(config):
        return 10 + (config.attention == "sdpa_efficient") * (1 if config.data.seq_len > 100 else -1)

    sweep = {"op.heads": list(range(1, 11)), "op.head_dim": [16, 32], "op.dropout": [0, 0.1]}
    sweep |= {"data.seq_len": [64, 128], "attention": ["sdpa", "sdpa_efficient"]}
    results = timed(speed, {"model": None, "op": {}, "data": {"tokens_per_batch": 1024}, "sweep": sweep})
    lines = printed(results).splitlines()
    assert lines[-3:] == [
        "One row overtakes another at 40 lengths, which the report lists.",
        "In 40 of 80 groups: Use sdpa, eager.",
        "In 40 of 80 groups: Use sdpa_efficient, eager.",
    ]
    assert (max(map(len, lines)) <= 80, sum("sdpa_efficient " in line for line in lines)) == (True, 80)
    assert render([results]).count("] overtakes [") == 40


def test_a_large_sweeps_charts_keep_the_backends_of_one_setting_together():
    sweep = {"attention": ["a", "b", "c"], "data.batch_size": [1, 2, 3, 4, 5], "data.seq_len": [32, 64]}
    results = timed(lambda cell: 10, {"sweep": sweep})
    lines = [("", [cell]) for cell in results.cells if cell.config.data.seq_len == 32]
    charts = _rivals_together(lines, ["data.batch_size"])
    assert [[row[0].config.attention for _, row in chart] for chart in charts] == [list("abc" * 4), list("abc")]
