"""Fills the page's template."""

import base64
import hashlib
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from attnbench import numbers
from attnbench.report import explanations
from attnbench.report.advice import Answer, answers, run_notes
from attnbench.report.commands import training_grid
from attnbench.report.html import charts
from attnbench.report.html.palette import Look, looks
from attnbench.report.labels import printable
from attnbench.report.script_answer import precision_of
from attnbench.report.sheets import sheets
from attnbench.report.side_by_side import run_names, side_by_side
from attnbench.report.table import Grid, Row, Table
from attnbench.results.compare import facts
from attnbench.results.record import Cell, Results

FILE_NAME = "report.html"

_HERE = Path(__file__).parent
# Tables show every cell. More pictures than these would only make the page slow.
_GROUPS_WITH_CHARTS = 8
_CURVES = 12


def render(runs: list[Results]) -> str:
    templates = Environment(
        loader=FileSystemLoader(_HERE), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["text"] = printable
    script = (_HERE / "sort.js").read_text(encoding="utf-8")
    backends = looks(cell.config.attention_name for run in runs for cell in run.cells)
    return templates.get_template("page.html").render(
        runs=[_run(name, results, backends) for name, results in zip(run_names(runs), runs, strict=True)],
        side_by_side=side_by_side(runs) if len(runs) > 1 else None,
        looks=backends,
        style=(_HERE / "page.css").read_text(encoding="utf-8"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _run(name: str, results: Results, backends: dict[str, Look]) -> dict[str, Any]:
    shown = sheets(results)
    ranked = [sheet.table for sheet in shown]
    curves = list(islice(charts.curves(results, backends), _CURVES + 1))
    findings = [[finding.kind, label, f"{finding.message}."] for label, finding in explanations.findings(results)]
    failures = [
        [row.name, *([table.title] if len(ranked) > 1 else []), row.cell.status, row.cell.reason or ""]
        for table in ranked
        for row in table.rows
        if not row.figures
    ]
    groups, is_a_script = [], any(cell.config.script for cell in results.cells)
    for number, sheet in enumerate(shown):
        table, drawn = sheet.table, number < _GROUPS_WITH_CHARTS and len(sheet.groups) == 1  # a sweep has its curves
        pictures = (charts.ratios_to_the_fastest, charts.speed_against_memory, charts.step_times) if drawn else ()
        groups.append(
            {
                "table": table,
                "rows": [_row(row, table) for row in table.rows if row.figures],
                "profiles": explanations.profile_grids(table, with_title=False),
                "charts": [chart for draw in pictures if (chart := draw(table, backends))],
            }
        )
    return {
        "name": name,
        "results": results,
        "groups": groups,
        "answers": [(answer, _before_and_after(answer)) for answer in answers(results, shown)],
        "crossovers": (crossovers := explanations.crossover_sentences(results)),
        "few_crossovers": len(crossovers) <= explanations.FEW_CROSSOVERS,
        "chief_findings": explanations.chief_findings(results, 3) if is_a_script else [],
        "notes": run_notes(results),
        "curves": curves[:_CURVES],
        "too_many_charts": len(curves) > _CURVES or len(ranked) > _GROUPS_WITH_CHARTS,
        "training": training_grid(results),
        "losses": list(charts.losses(results, backends)),
        "matrix": explanations.compile_matrix(results),
        "findings": Grid("Findings", ["kind", "cell", "evidence"], findings),
        "failures": Grid(
            "Not measured", ["cell", *(["group"] if len(ranked) > 1 else []), "status", "reason"], failures
        ),
        "environment": Grid("Environment", ["", "value"], list(map(list, facts(results.environment).items()))),
        "config": yaml.safe_dump(results.config, sort_keys=False, default_flow_style=None, allow_unicode=True),
    }


def _before_and_after(answer: Answer) -> list[dict[str, Any]]:
    """A bar for the script's step as it is, and one for each row that it could train with, to one scale."""
    if not (script := answer.script) or script.fastest is script.as_is or not script.as_is.metrics:
        return []
    rows = [("now", script.as_is), *((f"in {precision_of(x)}", x) for x in (script.own, script.lower) if x)]
    bars: list[dict[str, Any]] = []
    for name, cell in rows:
        if cell.metrics and (cell is not script.as_is or not bars):
            share, split = cell.metrics.step_ms / script.as_is.metrics.step_ms, _time_split(cell) or {"forward": 100}
            parts = {part: share * width for part, width in split.items()}
            bars.append({"name": name, "ms": numbers.significant(cell.metrics.step_ms), "parts": parts})
    return bars


def _row(row: Row, table: Table) -> dict[str, Any]:
    """Give a row its bars, as percentages of the group's longest."""
    metrics = row.cell.metrics
    assert metrics
    low, high = (x / metrics.it_per_s for x in metrics.it_per_s_ci or (metrics.it_per_s,) * 2)
    speed = 90 * metrics.speed(table.unit) / table.fastest
    parts = metrics.memory_split_bytes or {}
    return {
        "row": row,
        "speed": speed,
        "interval": (speed * low, min(100.0, speed * high)),
        "memory": {part: 100 * size / max(1, table.largest) for part, size in parts.items()},
        "time": _time_split(row.cell),
    }


def _time_split(cell: Cell) -> dict[str, float]:
    """Percentages of the step."""
    if not (cell.metrics and cell.profile and cell.profile.phases_ms):
        return {}
    parts: dict[str, float] = {phase: cell.profile.phases_ms.get(phase, 0.0) for phase in ("forward", "backward")}
    inside = (cell.profile.attention_forward_ms or 0.0, cell.profile.attention_backward_ms or 0.0)
    attention = {phase: min(ms, parts[phase]) for phase, ms in zip(parts, inside, strict=True)}
    parts = {"attention": sum(attention.values())} | {phase: ms - attention[phase] for phase, ms in parts.items()}
    parts["optimizer"] = cell.profile.phases_ms.get("optimizer", 0.0)
    whole = max(cell.profile.total_ms, cell.metrics.step_ms if cell.profile.launches else 0)
    parts["waiting"] = whole - sum(parts.values())
    return {name: 100 * ms / whole for name, ms in parts.items()}
