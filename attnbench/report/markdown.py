"""A report to paste into an issue."""

import re

from attnbench.report.advice import answers, run_notes
from attnbench.report.commands import training_grid
from attnbench.report.explanations import (
    chief_findings,
    compile_matrix,
    crossover_sentences,
    profile_grids,
)
from attnbench.report.labels import printable
from attnbench.report.sheets import sheets
from attnbench.report.side_by_side import run_names, side_by_side
from attnbench.report.table import Grid
from attnbench.results.compare import facts
from attnbench.results.record import Results

# An underscore inside a word means nothing to Markdown.
_MARKUP = re.compile(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])|(?<=\w):(?=//)|(?<=www)\.|^[-+=]")


def escape(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(text)).replace("@", "@\u200b")


def grid_lines(grid: Grid) -> list[str]:
    def line(entries: list[str]) -> str:
        return "| " + " | ".join([*map(escape, entries), *[""] * (len(grid.headings) - len(entries))]) + " |"

    table = [line(grid.headings), "|" + "---|" * len(grid.headings), *map(line, grid.rows)]
    return [*([f"**{escape(grid.title)}**", ""] if grid.title else []), *table, ""]


def markdown(runs: list[Results]) -> str:
    lines = grid_lines(side_by_side(runs)) if len(runs) > 1 else []
    for name, results in zip(run_names(runs), runs, strict=True):
        lines += [f"## {escape(name)}", "", *_run_lines(results)]
    return "\n".join(lines)


def _run_lines(results: Results) -> list[str]:
    shown, lines = sheets(results), []
    ranked = [sheet.table for sheet in shown]
    for table in ranked:
        lines += grid_lines(table.grid)
        lines += _bullets([f"{row.name}: {row.failure}" for row in table.rows if not row.figures])
    for answer in answers(results, shown):
        lines += [escape(answer.text), ""]
        lines += grid_lines(answer.changes) if answer.changes else []
        for purpose, code, _ in answer.steps:
            lines += [f"{escape(purpose)}:", "", f"    {printable(code)}", ""]
    lines += _bullets(crossover_sentences(results) + chief_findings(results) + run_notes(results))
    profiles = [grid for table in ranked for grid in profile_grids(table)]
    for grid in (training_grid(results), *profiles, compile_matrix(results)):
        lines += grid_lines(grid) if grid else []
    environment = " · ".join(f"{name} {value}" for name, value in facts(results.environment).items())
    return [*lines, escape(environment), "", f"    {printable(results.command)}", ""]


def _bullets(texts: list[str]) -> list[str]:
    return [*(f"- {escape(text)}" for text in texts), ""] if texts else []
