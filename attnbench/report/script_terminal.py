"""What a script's ranking ends with in the terminal: the answer first, and as much else as fits one screen."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from rich.console import Console

from attnbench.report.advice import Answer, answers, run_notes
from attnbench.report.explanations import chief_findings
from attnbench.report.labels import CellNames
from attnbench.report.sheets import sheets
from attnbench.report.terminal import SPARE_IN_A_RANKING, paragraph, print_grid, say
from attnbench.results.record import Results

_LINES = 30
_FINDINGS = 3
Block = Callable[[], None]


def print_for_a_script(console: Console, results: Results, files: Sequence[str]) -> None:
    shown, name = sheets(results), CellNames(results.cells)
    found = answers(results, shown)
    needed: list[Block] = [partial(_print_answer, console, answer) for answer in found[:1]]
    last: list[Block] = [partial(say, console, line) for line in files]
    # In the order in which they get room.
    failed = [cell for cell in results.cells if cell.status != "ok"]
    texts = [(f"- {name(x)} ({x.status}): {x.reason}", "red" if x.status == "wrong" else "yellow") for x in failed]
    findings = [(f"- {line}", "") for line in chief_findings(results, _FINDINGS)]
    optional: list[Block] = [partial(paragraph, console, *each, "  ") for each in [*texts[:2], *findings[:1]]]
    if not any(answer.changes for answer in found) or not any(cell.builds_on for cell in results.cells):
        grids = [replace(sheet.table.grid, title="") for sheet in shown]
        optional[:0] = [partial(print_grid, console, grid, SPARE_IN_A_RANKING) for grid in grids]
    rest = [*findings[1:], *texts[2:], *((note, "dim") for note in [*_given_up(found), *run_notes(results)])]
    optional += [partial(_print_answer, console, answer) for answer in found[1:]]
    optional += [partial(paragraph, console, *each, "  ") for each in rest]
    room = _LINES - 1 - sum(_height(console, block) for block in (*needed, *last))
    say(console, "")
    for block in needed:
        block()
    for block in optional:
        if (height := _height(console, block)) <= room:
            room -= height
            block()
    for block in last:
        block()


def _height(console: Console, block: Block) -> int:
    with console.capture() as captured:
        block()
    return captured.get().count("\n")


def _print_answer(console: Console, answer: Answer) -> None:
    paragraph(console, answer.text, "bold green")
    if answer.changes:
        say(console, "")
        print_grid(console, answer.changes, ["memory"])
    for purpose, code, _ in (step for step in answer.steps if step.is_command):
        say(console, f"{purpose}:")
        say(console, f"  {code}")  # on one line, however long, so that it can be copied
    say(console, "")


def _given_up(found: list[Answer]) -> list[str]:
    words = [words for answer in found if answer.script for words in answer.script.tried_in_vain()]
    return [f"Tried, without a further gain: {'; '.join(dict.fromkeys(words))}."] if words else []
