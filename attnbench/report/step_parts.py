"""Where a step goes."""

from attnbench import numbers
from attnbench.report.table import Grid, Table
from attnbench.results.record import Cell
from attnbench.results.shares import (
    data_share,
    line_shares_of_a_step,
    module_shares_of_a_step,
    other_work_share,
    passes_share,
    phase_share,
)

_MODULES = 6
_WORTH_A_ROW = 0.01


def parts_grid(table: Table) -> Grid | None:
    """Break down a script's step as it is, or that of a model's fastest uncompiled row."""
    for row in table.rows:
        which = "as the script is" if row.cell.config.script else f"with {row.name}"
        if grid := _parts_grid(row.cell, f"Where the time goes, {which}"):
            return grid
    return None


def _parts_grid(cell: Cell, title: str) -> Grid | None:
    """Each part as a share of the whole training, which also has the steps that evaluate or save."""
    if not cell.metrics or not (profile := cell.profile) or not (profile.module_shares or profile.line_shares):
        return None
    step_ms, modules = cell.metrics.step_ms, module_shares_of_a_step(cell)
    parts = dict(list(modules.items())[:_MODULES])
    parts["the other modules" if modules else "the model"] = passes_share(cell) - sum(parts.values())
    parts |= {f"the line {line}": share for line, share in line_shares_of_a_step(cell).items()}
    parts |= {"the optimizer": phase_share(cell, profile.phases_ms.get("optimizer", 0)), "the loader": data_share(cell)}
    other = other_work_share(cell.trials)
    rows = [
        [name, numbers.significant(share * step_ms), f"{share * (1 - other):.0%}"]
        for name, share in sorted(parts.items(), key=lambda part: -part[1])
        if share >= _WORTH_A_ROW
    ]
    rows += [["evaluating, sampling and saving", "", f"{other:.0%}"]] if other >= _WORTH_A_ROW else []
    return Grid(title, ["part", "ms a step", "of the training"], rows)
