"""One record for each cell, for spreadsheets and data frames."""

import csv
import io
from typing import Any

from attnbench.report.labels import printable, settings_by_key, show
from attnbench.report.side_by_side import run_names
from attnbench.results.record import Cell, Fit, Results

# Fields of `Metrics`, in the order of their columns.
_SPEED = ("it_per_s", "tokens_per_s", "step_ms")
_COST = ("peak_memory_bytes", "tflops", "mfu", "scaling_efficiency", "watts", "joules_per_token")


def records(results: Results) -> list[dict[str, Any]]:
    environment = {"device": results.environment.device.name, "torch": results.environment.versions.get("torch")}
    return [
        {"id": cell.id, "group": cell.group, "part": cell.part, "attention": None, "compile.mode": None}
        | _figures(cell)
        | (_training(cell.fit) if results.kind == "fit" else {})
        | settings_by_key(cell.sized_config)
        | environment
        for cell in results.cells
    ]


def _figures(cell: Cell) -> dict[str, Any]:
    metrics, versus = cell.metrics, cell.vs_baseline
    low, high = (metrics and metrics.it_per_s_ci) or (None, None)
    ratio_low, ratio_high = (versus and versus.ci) or (None, None)
    return {
        "status": cell.status,
        **{name: getattr(metrics, name, None) for name in (*_SPEED, *_COST)},
        "it_per_s_low": low,
        "it_per_s_high": high,
        "ratio": versus and versus.ratio,
        "ratio_low": ratio_low,
        "ratio_high": ratio_high,
        "verdict": versus and versus.verdict,
        "different_function": versus and versus.different_function,
        "trials": len(cell.trials),
        "attention_share": cell.profile.attention_share if metrics and cell.profile else None,
        "compile_seconds": cell.compile and cell.compile.seconds,
        "graph_breaks": cell.compile and cell.compile.graph_breaks,
        "recompiles": cell.compile and cell.compile.recompiles,
        "kernel_family": cell.kernel_family,
        "findings": " ".join(finding.kind for finding in cell.findings),
        "reason": cell.reason,
    }


def _training(fit: Fit | None) -> dict[str, Any]:
    return {
        "steps": fit.steps if fit else 0,
        "seconds": fit.curve[-1].seconds if fit and fit.curve else None,
        "loss": fit.latest_loss if fit and fit.curve else None,
        "validation_loss": fit.validation[-1].loss if fit and fit.validation else None,
    }


def as_csv(runs: list[Results]) -> str:
    rows = [{"run": name} | record for name, run in zip(run_names(runs), runs, strict=True) for record in records(run)]
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _inert(value: Any) -> Any:
    """Text that a spreadsheet will not take for a formula."""
    if isinstance(value, list | dict):
        value = show(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
