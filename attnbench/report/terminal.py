"""What a run ends with in the terminal."""

import errno
import os
import re
import textwrap
from collections.abc import Sequence
from itertools import zip_longest

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from attnbench.report.advice import answers, run_notes
from attnbench.report.commands import training_grid
from attnbench.report.explanations import (
    FEW_CROSSOVERS,
    chief_findings,
    compile_matrix,
    crossover_sentences,
    profile_grids,
)
from attnbench.report.labels import printable
from attnbench.report.sheets import sheets
from attnbench.report.table import Grid, Table
from attnbench.results.ranking import partition
from attnbench.results.record import Results

_GAP = "  "
_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s'"])+""")  # of a command, as shlex quotes it
# The report has them all.
SPARE_IN_A_RANKING = ("compiling", "watts", "launch ms", "J/token", "MFU", "GPU ms", "tok/s", "TFLOP/s")
_SPARE_IN_A_PROFILE = ("model gain", "loader", "optimizer", "attn gain", "forward", "backward")
_CELLS_WITH_PROFILES = 24  # beyond this, they are left to the report


class Output(Console):
    def on_broken_pipe(self) -> None:
        """Go on without output if the reader has gone, as `head` does, so that the run is not lost."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

    def _write_buffer(self) -> None:
        try:
            super()._write_buffer()
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            self.on_broken_pipe()  # the terminal was closed, and the shell has not passed on its SIGHUP yet


def say(console: Console, text: str, style: str = "") -> None:
    """Print a line as plain text, whatever it holds, and never cut it to fit."""
    console.print(Text(printable(text), style), soft_wrap=True)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lay rows out in columns. A short row's last entry runs on, without widening a column."""
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(len(row[n]) for row in rows if len(row) > n + 1) for n in range(max(map(len, rows)) - 1)]
    return [_GAP.join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip() for row in rows]


def paragraph(console: Console, text: str, style: str = "", indent: str = "") -> None:
    """Print prose within the terminal's width. Paths and names stay whole."""
    lines = textwrap.wrap(
        printable(text), console.width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    for line in lines:
        say(console, line, style)


def command_lines(command: str, width: int) -> list[str]:
    """Break it between words as a shell allows, so that it can still be copied."""
    lines = [" "]
    for word in _WORD.findall(command):
        if len(lines[-1]) + len(word) + 3 > width and lines[-1].strip():
            lines[-1] += " \\"
            lines.append("   ")
        lines[-1] += f" {word}"
    return lines


def print_grid(console: Console, grid: Grid, spare: Sequence[str] = ()) -> None:
    """To fit the terminal, the `spare` columns go in their order, and then the widest entries wrap."""
    grid = Grid(grid.title, grid.headings, [list(map(printable, row)) for row in grid.rows])
    for heading in spare:
        if max(map(len, aligned([grid.headings, *grid.rows]))) > console.width:
            grid = grid.without([heading])
    table = rich.table.Table(box=None, pad_edge=False, header_style="underline")
    for heading, width in zip(grid.headings, _widths(grid, console.width), strict=True):
        table.add_column(Text(printable(heading)), overflow="fold", width=width)
    for row in grid.rows:
        table.add_row(*map(Text, row))
    paragraph(console, grid.title, "bold")
    for segments in console.render_lines(table, pad=False):
        line = Text.assemble(*((segment.text, segment.style or "") for segment in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _widths(grid: Grid, room: int) -> list[int | None]:
    """Narrow the widest columns, but break no word. Where that is not enough, rich decides."""
    columns = list(zip_longest(grid.headings, *grid.rows, fillvalue=""))
    widths = [max(map(cell_len, column)) for column in columns]
    least = [max(map(cell_len, " ".join(column).split()), default=0) for column in columns]
    room -= len(_GAP) * (len(columns) - 1)
    if sum(least) > room:
        return [None] * len(columns)
    while sum(widths) > room:
        widths[max(range(len(widths)), key=lambda n: widths[n] - least[n])] -= 1
    return list(widths)


def print_results(console: Console, results: Results, files: Sequence[str] = ()) -> None:
    """The details come first, so that the answer is what stays on the screen. `files` say where things were written."""
    shown, brief = sheets(results), len(results.cells) > _CELLS_WITH_PROFILES
    details = [grid for sheet in shown if not brief for grid in profile_grids(sheet.table)]
    for grid in filter(None, [*details, compile_matrix(results)]):
        say(console, "")
        print_grid(console, grid, _SPARE_IN_A_PROFILE)
    if found := chief_findings(results):
        say(console, "")
        say(console, "Findings", "bold")
    for line in found:
        paragraph(console, f"- {line}", indent="  ")
    say(console, "")
    for note in run_notes(results):
        paragraph(console, note, "dim", "  ")
    for line in files:
        say(console, line)
    for sheet in shown:
        say(console, "")
        _print_ranking(console, sheet.table, [*SPARE_IN_A_RANKING, *(["memory"] if brief else [])])
    if training := training_grid(results):
        say(console, "")
        print_grid(console, training)
    say(console, "")
    crossovers = crossover_sentences(results)
    if len(crossovers) > FEW_CROSSOVERS:
        crossovers = [f"One row overtakes another at {len(crossovers)} lengths, which the report lists."]
    for sentence in crossovers:
        paragraph(console, sentence, "bold", "  ")
    for answer in answers(results, shown):
        paragraph(console, answer.text, "bold green", "  ")
        if answer.changes:
            print_grid(console, answer.changes)
        for purpose, code, is_command in answer.steps:
            paragraph(console, f"{purpose}:")
            if is_command:
                for line in command_lines(code, console.width):
                    say(console, line)
            else:
                paragraph(console, f"  {code}", indent="      ")


def _print_ranking(console: Console, table: Table, spare: Sequence[str]) -> None:
    print_grid(console, table.grid, spare)
    failed = partition((row for row in table.rows if not row.figures), lambda row: row.failure)
    for failure, (first, *rest) in failed.items():
        who = first.name + (f" and {len(rest)} more" if rest else "")
        paragraph(console, f"- {who}: {failure}", "red" if first.cell.status == "wrong" else "yellow", "  ")
