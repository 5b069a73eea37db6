"""The ranking as rows of text, for every view to lay out."""

import re
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

from attnbench import numbers
from attnbench.report.labels import (
    group_title,
    not_changes,
    other_changes,
    shown_settings,
    varying_by_part,
    varying_keys,
)
from attnbench.results.ranking import partition, standings_of
from attnbench.results.record import Cell, Comparison, Results, Unit, common_unit


@dataclass(frozen=True)
class Grid:
    """A table of plain text, which the terminal, Markdown and HTML each lay out in their way."""

    title: str
    headings: list[str]
    rows: list[list[str]]  # a short row's last entry runs on to the end

    def without(self, headings: Container[str]) -> "Grid":
        kept = [place for place, heading in enumerate(self.headings) if heading not in headings]
        rows = [[row[n] for n in kept if n < len(row)] for row in self.rows]
        return Grid(self.title, [self.headings[n] for n in kept], rows)

    def without_blank_columns(self) -> "Grid":
        return self.without([name for n, name in enumerate(self.headings) if not any(row[n] for row in self.rows)])


@dataclass(frozen=True)
class Row:
    cell: Cell
    labels: list[str]
    figures: list[str]  # empty for a cell that is not ok

    @property
    def name(self) -> str:
        """The row's labels, less the blank ones of settings that have no effect on its cell."""
        return ", ".join(filter(None, self.labels))

    @property
    def failure(self) -> str:
        return f"{self.cell.status}: {self.cell.reason}"


@dataclass(frozen=True)
class Table:
    group: str
    parts: list[str]  # of the config, that its title names
    facts: list[str]  # that all its rows share, with the device last
    keys: list[str]  # in which its cells differ
    label_headings: list[str]
    figure_headings: list[str]
    rows: list[Row]

    @property
    def title(self) -> str:
        return (f"{', '.join(self.parts)}: " if self.parts else "") + " · ".join(self.facts)

    @property
    def grid(self) -> Grid:
        rows = [row.labels + (row.figures or [row.cell.status]) for row in self.rows]
        return Grid(self.title, self.label_headings + self.figure_headings, rows)

    @cached_property
    def unit(self) -> Unit:
        return common_unit(row.cell for row in self.rows)

    @cached_property
    def fastest(self) -> float:
        return max((row.cell.metrics.speed(self.unit) for row in self.rows if row.cell.metrics), default=0)

    @cached_property
    def largest(self) -> int:
        return max((row.cell.metrics.peak_memory_bytes or 0 for row in self.rows if row.cell.metrics), default=0)


def tables(results: Results) -> list[Table]:
    varying = varying_by_part(results.cells)
    found, standings = [], standings_of(results)
    for group, cells in partition(results.cells, lambda cell: cell.group).items():
        configs = [cell.config for cell in cells]
        keys = varying_keys(configs)
        extra = not_changes(keys) if configs[0].script else [x for x in keys if x not in ("attention", "compile.mode")]
        second = "compile" if not configs[0].script else "changes" if any(map(other_changes, configs)) else None
        ranked = [standings[group].best, *(cell for cell, _ in standings[group].others)] if group in standings else []
        ranked += [cell for cell in cells if cell.status != "ok"]
        if "data.batch_size" not in keys and any(cell.batch_size for cell in cells):
            extra.append("data.batch_size")
        figures = [_figures(cell) for cell in ranked]
        headings = ["it/s", "vs baseline", "tok/s", "MFU", "memory"]
        if configs[0].op:
            headings = ["ms", "vs baseline", "TFLOP/s", "memory", "GPU ms", "launch ms"]
        headings += ["watts", "J/token", "scaling", "compiling"]
        headings = [name for name in headings if name == headings[0] or any(own.get(name) for own in figures)]
        rows = [
            Row(cell, _labels(cell, second, extra), [own.get(heading, "") for heading in headings] if own else [])
            for cell, own in zip(ranked, figures, strict=True)
        ]
        part = cells[0].part
        batch = next((cell.batch for cell in cells if cell.batch), None)
        unmeasured = next((cell.left_out for cell in cells if cell.left_out), None)
        facts = [*group_title(configs, varying[part], batch, unmeasured), results.environment.device.name]
        parts = list(dict.fromkeys(cell.part for cell in cells if cell.part))
        labels = ["attention", *filter(None, [second])]
        labels += [key.partition(".")[2] or key for key in extra]
        found.append(Table(group, parts, facts, keys, labels, headings, rows))
    return found


def _labels(cell: Cell, second: str | None, keys: list[str]) -> list[str]:
    remarks: list[str] = list(cell.remarks)
    if cell.kernel_family and not _words(cell.kernel_family) <= _words(cell.config.attention_name):
        remarks.insert(0, cell.kernel_family)
    if any(trial.noise for trial in cell.trials):
        remarks.append("noisy")
    if cell.metrics and cell.is_fragile:
        remarks.append("fragile")
    name = cell.config.attention_name + (f" ({', '.join(remarks)})" if remarks else "")
    mode = ", ".join(other_changes(cell.config)) if cell.config.script else cell.config.compile.mode
    return [name, *([mode] if second else []), *shown_settings(cell.sized_config, keys).values()]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[a-z0-9]+", name.lower()))


def _figures(cell: Cell) -> dict[str, str]:
    if not (metrics := cell.metrics):
        return {}
    interval, mfu = metrics.it_per_s_ci, metrics.mfu
    figures = {
        "it/s": _with_interval(metrics.it_per_s, interval),
        "ms": _with_interval(metrics.step_ms, interval and (1000 / interval[1], 1000 / interval[0])),
        "vs baseline": versus(cell.vs_baseline) if cell.vs_baseline else "",
        "tok/s": numbers.scaled(metrics.tokens_per_s) if metrics.tokens_per_s else "",
        "TFLOP/s": numbers.significant(metrics.tflops) if metrics.tflops else "",
        "MFU": "" if mfu is None else f"{mfu:.0%}" if mfu >= 0.1 else f"{mfu:.1%}",
        "memory": numbers.size(metrics.peak_memory_bytes) if metrics.peak_memory_bytes else "",
    }
    if cell.given_up and cell.vs_baseline:
        figures["vs baseline"] = f"{cell.vs_baseline.ratio:.2f}× in one trial"
    if metrics.watts:
        figures["watts"] = f"{metrics.watts:.0f}"
    if (joules := metrics.joules_per_token) and not cell.config.op:
        figures["J/token"] = f"{numbers.significant(1000 * joules)}m" if joules < 1 else numbers.significant(joules)
    if metrics.scaling_efficiency:
        figures["scaling"] = f"{metrics.scaling_efficiency:.0%}"
    if (profile := cell.profile) and profile.launches and profile.launch_ms:
        figures["GPU ms"] = numbers.significant(profile.total_ms)
        figures["launch ms"] = numbers.significant(profile.launch_ms, 2)
    if record := cell.compile:
        cold = f"{record.seconds:.0f} s" + (" (cached)" if record.cached else "")
        figures["compiling"] = f"{cold}, {numbers.counted(record.graph_breaks, 'break')}"
        figures["compiling"] += f", {numbers.counted(record.recompiles, 'recompile')}" if record.recompiles else ""
    return figures


def _with_interval(value: float, interval: tuple[float, float] | None) -> str:
    if not interval:
        return numbers.significant(value)
    half, places = (interval[1] - interval[0]) / 2, numbers.decimals(value)
    if half > value / 2:  # it is far from symmetric by then
        return f"{numbers.significant(value)} ({numbers.significant(interval[0], 2)} to {numbers.scaled(interval[1])})"
    return f"{numbers.significant(value)} ± {max(half, 10**-places):,.{places}f}"


def versus(comparison: Comparison) -> str:
    ratio, interval = comparison.ratio, comparison.ci
    text = {
        "baseline": "baseline (stand-in)" if comparison.stand_in else "baseline",
        "faster": f"{ratio:.2f}× faster",
        "slower": f"{1 / ratio:.2f}× slower",
        "tied": "tied",
        "undecided": _what_is_known(interval) if interval else f"{ratio:.2f}× so far",
        None: f"{ratio:.2f}×",
    }[comparison.verdict]
    return text + (", different function" if comparison.different_function else "")


def _what_is_known(interval: tuple[float, float]) -> str:
    """For an interval that is neither within the tie's bounds, nor beyond them."""
    if interval[1] > 2:  # a few scattered trials can put that end at any height
        return f"unclear, {interval[0]:.2f}× or more"
    low, high = (100 * (end - 1) for end in interval)
    places = 1 if high - low < 5 else 0
    if low > 0:
        return f"{low:.{places}f} to {high:.{places}f}% faster"
    if high < 0:
        return f"{-high:.{places}f} to {-low:.{places}f}% slower"
    return f"unclear, {low:+.{places}f} to {high:+.{places}f}%"


def speeds_or_statuses(cells: list[Cell]) -> list[str]:
    """Show one cell of several runs in one unit. The column's heading says tokens, so steps are marked."""
    unit = common_unit(cells)
    mark = "" if unit == "tokens" else " it/s"
    return [numbers.scaled(cell.metrics.speed(unit)) + mark if cell.metrics else cell.status for cell in cells]
