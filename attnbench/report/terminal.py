"""What a run ends with in the terminal."""

import textwrap
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from attnbench.report.advice import next_steps, recommendations, run_notes
from attnbench.report.commands import training_grid
from attnbench.report.explanations import (
    chief_findings,
    compile_matrix,
    crossover_sentences,
    profile_grids,
)
from attnbench.report.labels import printable
from attnbench.report.table import Grid, Table, tables
from attnbench.results.record import Results

_GAP = "  "
_CELLS_WITH_PROFILES = 24  # beyond this, they are left to the report


def say(console: Console, text: str, style: str = "") -> None:
    """Print a line as plain text, whatever it holds, and never cut it to fit."""
    console.print(Text(printable(text), style), soft_wrap=True)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A row may be short. Its last entry then runs on, without widening a column."""
    widths = [max(len(row[n]) for row in rows if len(row) > n + 1) for n in range(max(map(len, rows)) - 1)]
    return [_GAP.join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip() for row in rows]


def print_grid(console: Console, grid: Grid) -> None:
    heading, *lines = aligned([grid.headings, *grid.rows])
    say(console, grid.title, "bold")
    say(console, heading, "underline")
    for line in lines:
        say(console, line)


def print_results(console: Console, results: Results) -> None:
    ranked = tables(results)
    advice, commands = recommendations(results, ranked), next_steps(results)
    brief = len(results.cells) > _CELLS_WITH_PROFILES
    for grid in (*(grid for table in ranked if not brief for grid in profile_grids(table)), compile_matrix(results)):
        if grid:
            say(console, "")
            print_grid(console, grid)
    if found := chief_findings(results):
        say(console, "")
        say(console, "Findings", "bold")
    for line in found:
        say(console, f"- {line}")
    for table in ranked:
        say(console, "")
        _print_table(console, table)
        say(console, "")
        say(console, advice[table.group], "bold green")
        for purpose, code in commands[table.group]:
            say(console, f"{purpose}: {code}")
    if grid := training_grid(results):
        say(console, "")
        print_grid(console, grid)
    say(console, "")
    for sentence in crossover_sentences(results):
        say(console, sentence, "bold")
    for note in run_notes(results):
        say(console, note, "dim")


def _print_table(console: Console, table: Table) -> None:
    say(console, table.title, "bold")
    heading, *lines = aligned(
        [
            table.label_headings + table.figure_headings,
            *(row.labels + (row.figures or [row.failure]) for row in table.rows),
        ]
    )
    say(console, heading, "underline")
    indent = " " * heading.index(_GAP + table.figure_headings[0]) + _GAP
    for row, line in zip(table.rows, lines, strict=True):
        wraps = not row.figures and console.is_terminal
        for part in (
            textwrap.wrap(line, max(console.width, len(heading)), subsequent_indent=indent) if wraps else [line]
        ):
            say(console, part, "" if row.figures else "red" if row.cell.status == "wrong" else "yellow")
