"""What a script's ranking says, on made-up speeds."""

import io
import sys

import pytest
from rich.console import Console

from attnbench.report.advice import answers, run_notes
from attnbench.report.explanations import findings
from attnbench.report.html.page import render
from attnbench.report.script_answer import ScriptAnswer
from attnbench.report.script_terminal import print_for_a_script
from attnbench.report.sheets import sheets
from attnbench.results.ranking import standings_of
from attnbench.results.record import Causes, CodeEvent
from attnbench.results.summary import summarise
from tests.results.made_up import timed
from tests.runner.test_search import World


def terminal(results, width=80):
    console = Console(file=io.StringIO(), width=width)
    print_for_a_script(console, results, ["Report: runs/train/report.html"])
    return console.file.getvalue().splitlines()


def with_troubles(world):
    for cell in world.results.cells:
        cell.notes = [f"A note of two lines, number {number}. " * 3 for number in range(20)]
        cell.profile.host_syncs = [CodeEvent(where="train.py:9", reason="item")]
        for trial in cell.trials:
            trial.tokens, trial.slots, trial.needed_share, trial.left_out_share = 50, 1000, 0.1, 0.4
    summarise(world.results)
    return world.results


def test_the_answer_comes_first_and_all_fits_a_screen(monkeypatch):
    results = with_troubles(World(monkeypatch).finished())
    lines = terminal(results)
    assert (len(lines) <= 30, lines[-1]) == (True, "Report: runs/train/report.html")
    assert lines[1].startswith("Your script can train 4.92× as fast in bf16")
    assert sum("attnbench exec" in line for line in lines) == 2
    assert not any("model.compile()" in line for line in lines)
    page = render([results])
    assert page.index("4.92×") < page.index("in bf16: 20.3 ms") < page.index("model.compile()") < page.index("<h2")


def test_findings_come_once_and_by_their_cost(monkeypatch):
    found = [finding for _, finding in findings(with_troubles(World(monkeypatch).finished()))]
    assert [finding.kind for finding in found] == ["padding_waste", "other_work", "host_sync"]
    assert ("Pad to the longest row" in found[0].message, "10× fewer" in found[0].message) == (True, True)


def test_a_row_that_lost_on_a_busy_machine_is_told_first(monkeypatch):
    results = World(monkeypatch, {"sdpa attention": 0.3}, compile="inductor", precision="bf16-mixed").finished().results
    for cell, share in zip(results.cells, (0.1, 0.5), strict=False):
        for trial in cell.trials:
            trial.waiting_seconds = share * trial.seconds
    summarise(results)
    assert "sdpa: the training thread waited for a free core 50%" in " ".join(terminal(results, width=200))


def test_a_script_with_nothing_to_gain_is_told_so(monkeypatch):
    gains = dict.fromkeys(["sdpa attention", "flash_attn_3 attention", "torch.compile", "bf16", "TF32"], 0.8)
    lines = " ".join(terminal(World(monkeypatch, gains | {"fused Adam": 0.99}).finished().results, 200))
    assert "Leave the script as it is: it was not shown to be faster with sdpa attention, " in lines
    assert "attnbench exec" not in lines


def test_a_script_that_only_an_edit_can_speed_up_is_not_told_to_stay(monkeypatch):
    gains = dict.fromkeys(
        ["sdpa attention", "flash_attn_3 attention", "torch.compile", "bf16", "TF32", "fused Adam"], 0.8
    )
    lines = " ".join(terminal(with_troubles(World(monkeypatch, gains).finished()), 400))
    assert ("an edit of your own could save 95% of its time" in lines, "Leave the script" in lines) == (True, False)


def test_a_wait_for_the_host_that_cuda_graphs_have_mended_asks_for_no_edit(monkeypatch):
    world = World(monkeypatch, busy=0.3).finished()
    assert [x.cost for x in world.results.cells[0].findings if x.kind == "launch_bound"] == [pytest.approx(0.7, 0.01)]
    assert "CUDA graphs" in world.trained_with()
    assert "an edit of your own" not in world.answer.advice
    assert "launch_bound" not in [x.kind for _, x in findings(world.results)]


@pytest.mark.parametrize(
    ("reason", "blames_the_line"),
    [("a mask tensor is read on the host, to give this backend the pattern in it", False), ("Tensor.item()", True)],
)
def test_a_graph_break_that_the_backend_makes_asks_for_no_edit(reason, blames_the_line, monkeypatch):
    world = World(monkeypatch).finished()
    record = next(cell.compile for cell in world.results.cells if cell.compile)
    record.graph_breaks, record.breaks = 1, [CodeEvent(where="train.py:9", reason=reason, count=1)]
    summarise(world.results)
    [message] = [x.message for _, x in findings(world.results) if x.kind == "graph_break"]
    assert ("Rewrite the line" in message) == blames_the_line


def test_a_row_with_cuda_graphs_is_not_told_that_it_may_lead_with_them(monkeypatch):
    world = World(monkeypatch, busy=0.3).finished()
    waits = next(x for x in world.results.cells if x.config.compile.cuda_graphs and not x.lowers_precision)
    waits.profile.phases_ms = {"forward": 0.01}
    summarise(world.results)
    assert world.answer.advice.endswith("it may lead with a larger batch.")


def test_cuda_graphs_are_no_advice_for_a_script_whose_sizes_change(monkeypatch):
    world = World(monkeypatch, busy=0.3, uneven=True, changing_sizes=[(0, 0, 1)]).finished()
    assert [x.message.rpartition(". ")[2] for _, x in findings(world.results) if x.kind == "launch_bound"] == [
        "Use a larger batch"
    ]


def test_a_large_gain_without_a_verdict_is_no_reason_to_leave_the_script(monkeypatch):
    world = World(monkeypatch, {"fused Adam": 0.9}, compile="inductor", precision="bf16-mixed").finished()
    for trial, slowdown in zip(world.results.cells[1].trials, (0.85, 1, 1 / 0.85), strict=True):
        trial.seconds *= slowdown
    summarise(world.results)
    assert world.answer.advice.startswith("The script seemed 1.20× as fast with sdpa attention, but the trials scatter")


def test_an_interrupted_search_says_what_it_has_and_what_it_lacks(monkeypatch):
    results = World(monkeypatch).finished().results
    for cell in results.cells:
        cell.trials = [] if cell.builds_on else cell.trials[:1]
        cell.status, cell.metrics = ("pending", None) if cell.builds_on else (cell.status, cell.metrics)
    summarise(results)
    (answer,) = answers(results, sheets(results))
    assert answer.text.startswith("Fastest so far: ")
    assert "torch.compile (pending)" in answer.text


def test_only_a_missing_backend_that_could_win_is_named(monkeypatch):
    results = World(monkeypatch).finished().results
    results.left_out = {"natten": "it only does neighborhoods", "flash_attn": "not installed", "fla": "not installed"}
    results.cannot_apply, results.cells[0].rivals = ["natten"], {"flash_attn": []}
    results.to_install = {name: f"it is not installed: pip install {name}" for name in ("flash_attn", "fla")}
    assert run_notes(results)[-1] == "flash_attn could win, but it is not installed: pip install flash_attn"
    assert not any("natten" in note or "install fla\n" in note + "\n" for note in run_notes(results))


def test_vars_get_a_winner_by_tokens_a_second():
    script = {"script": {"command": [sys.executable, "train.py", "{b}"]}}
    results = timed(lambda config: {2: 10, 32: 2}[config.vars["b"]], script, "vars.b=2,32", "attention=as_is")
    for cell in results.cells:
        for trial in cell.trials:
            trial.tokens = trial.slots = 100 * cell.config.vars["b"]
    summarise(results)
    first = answers(results, sheets(results))[0]
    assert first.advice.startswith("b=32 trains on the most tokens a second: 3.20× as many as b=2. Another batch size")
    assert first.steps[0].code.endswith("train.py 32")


def test_where_nothing_gains_a_backends_slow_path_says_why(monkeypatch):
    gains = dict.fromkeys(["sdpa attention", "flash_attn_3 attention", "torch.compile", "bf16", "TF32"], 0.8)
    results = World(monkeypatch, gains | {"fused Adam": 0.99}).finished().results
    results.cells[1].causes = Causes(slow_paths=["on CPU, dropout rules out its fused kernel"])
    summarise(results)
    assert "sdpa: on CPU, dropout rules out its fused kernel" in " ".join(terminal(results, 200))


def test_a_backend_that_has_a_row_in_bf16_is_not_said_to_have_none(monkeypatch):
    results = World(monkeypatch).finished().results
    results.left_out = dict.fromkeys(["flash_attn_3", "naive"], "it is slow")
    assert "No row for naive: it is slow." in run_notes(results)


def test_a_gain_on_the_way_that_the_trials_do_not_show_is_marked(monkeypatch):
    results = World(monkeypatch).finished().results
    answer = ScriptAnswer.of(*standings_of(results).values(), results.cells)
    assert not any("undecided" in row[2] for row in answer.grid().rows)
    answer.own.vs_baseline.verdict = "undecided"
    assert sum(row[2].endswith("×, undecided") for row in answer.grid().rows) == 1
