"""Where a step goes."""

from statistics import fmean

from attnbench import numbers
from attnbench.report.table import Grid, Table
from attnbench.results.record import Cell

_MODULES = 6
_WORTH_A_ROW = 0.01


def parts_grid(table: Table) -> Grid | None:
    """Break down a script's step as it is, or that of a model's fastest uncompiled row."""
    titles = ("as the script is" if row.cell.config.script else f"with {row.name}" for row in table.rows)
    grids = (
        _parts_grid(row.cell, f"Where the time goes, {title}") for row, title in zip(table.rows, titles, strict=True)
    )
    return next(filter(None, grids), None)


def _parts_grid(cell: Cell, title: str) -> Grid | None:
    """Each part as a share of the whole training, which also has the steps that evaluate or save."""
    if not cell.metrics or not (profile := cell.profile) or not (profile.module_shares or profile.line_shares):
        return None
    step_ms, phases = cell.metrics.step_ms, profile.phases_ms
    whole = step_ms if profile.launches else profile.total_ms  # on CPU, the phases are of the quickest of a few steps
    lines = {f"the line {line}": share for line, share in profile.line_shares.items()}
    passes = (phases.get("forward", 0) + phases.get("backward", 0)) / whole
    passes = max(0.0, passes - (0 if profile.launches else sum(lines.values())))
    heaviest = list(profile.module_shares.items())
    parts = {name: share * passes for name, share in heaviest[:_MODULES]}
    parts["the other modules" if heaviest else "the model"] = passes - sum(parts.values())
    loader = sum(trial.data_seconds for trial in cell.trials) / sum(trial.seconds for trial in cell.trials)
    parts |= lines | {"the optimizer": phases.get("optimizer", 0) / whole, "the loader": loader}
    other = fmean(trial.left_out_share or 0 for trial in cell.trials)
    rows = [
        [name, numbers.significant(share * step_ms), f"{share * (1 - other):.0%}"]
        for name, share in sorted(parts.items(), key=lambda part: -part[1])
        if share >= _WORTH_A_ROW
    ]
    rows += [["evaluating, sampling and saving", "", f"{other:.0%}"]] if other >= _WORTH_A_ROW else []
    return Grid(title, ["part", "ms a step", "of the training"], rows)
