"""The ranking as rows of text, for every view to lay out."""

from dataclasses import dataclass

from attnbench.report import numbers
from attnbench.report.labels import group_title, setting, show, varying_keys
from attnbench.results.ranking import partition
from attnbench.results.record import Cell, Comparison, Results

_PICKS_ITS_KERNEL = ("sdpa", "xformers", "natten", "nested")


@dataclass(frozen=True)
class Row:
    cell: Cell
    labels: list[str]
    figures: list[str]  # empty for a cell that is not ok

    @property
    def failure(self) -> str:
        return f"{self.cell.status}: {self.cell.reason}"


@dataclass(frozen=True)
class Table:
    group: str
    title: str
    keys: list[str]  # in which its cells differ
    label_headings: list[str]
    figure_headings: list[str]
    rows: list[Row]


def tables(results: Results) -> list[Table]:
    varying = varying_keys(cell.config for cell in results.cells)
    found = []
    for group, cells in partition(results.cells, lambda cell: cell.group).items():
        configs = [cell.config for cell in cells]
        keys = varying_keys(configs)
        extra = [key for key in keys if key not in ("attention", "compile.mode")]
        ranked = sorted(cells, key=lambda cell: -cell.metrics.tokens_per_s if cell.metrics else 0)
        headings = ["it/s", "vs baseline", "tok/s", "MFU", "memory"] + ["compiling"] * any(c.compile for c in cells)
        rows = [Row(cell, _labels(cell, extra), _figures(cell)[: len(headings)]) for cell in ranked]
        title = f"{group_title(configs, varying)} · {results.environment.device.name}"
        labels = ["attention", "compile", *(key.partition(".")[2] or key for key in extra)]
        found.append(Table(group, title, keys, labels, headings, rows))
    return found


def _labels(cell: Cell, keys: list[str]) -> list[str]:
    remarks = [cell.kernel_family] if cell.kernel_family and cell.config.attention in _PICKS_ITS_KERNEL else []
    remarks += cell.remarks + ["noisy"] * any(trial.noise for trial in cell.trials)
    name = cell.config.attention + (f" ({', '.join(remarks)})" if remarks else "")
    return [name, cell.config.compile.mode, *(show(setting(cell.config, key)) for key in keys)]


def _figures(cell: Cell) -> list[str]:
    if not (metrics := cell.metrics):
        return []
    speed = numbers.significant(metrics.it_per_s)
    if interval := metrics.it_per_s_ci:
        half, places = (interval[1] - interval[0]) / 2, numbers.decimals(metrics.it_per_s)
        speed += f" ± {max(half, 10**-places):,.{places}f}"
    compiling = ""
    if record := cell.compile:
        compiling = f"{record.seconds:.0f} s, {numbers.counted(record.graph_breaks, 'break')}"
        compiling += f", {numbers.counted(record.recompiles, 'recompile')}" if record.recompiles else ""
    return [
        speed,
        versus(cell.vs_baseline) if cell.vs_baseline else "",
        numbers.scaled(metrics.tokens_per_s),
        "" if metrics.mfu is None else f"{metrics.mfu:.0%}" if metrics.mfu >= 0.1 else f"{metrics.mfu:.1%}",
        numbers.size(metrics.peak_memory_bytes) if metrics.peak_memory_bytes else "",
        compiling,
    ]


def versus(comparison: Comparison) -> str:
    ratio, interval = comparison.ratio, comparison.ci
    text = {
        "baseline": "baseline (stand-in)" if comparison.stand_in else "baseline",
        "faster": f"{ratio:.2f}× faster",
        "slower": f"{1 / ratio:.2f}× slower",
        "tied": "tied",
        "undecided": f"undecided ({interval[0]:.2f}× to {min(interval[1], 999):.2f}×)" if interval else "undecided",
        None: f"{ratio:.2f}×",
    }[comparison.verdict]
    return text + (", different function" if comparison.different_function else "")
