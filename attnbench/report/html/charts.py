"""The report's pictures, as SVG."""

import io
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from attnbench import numbers
from attnbench.report.html.palette import Look
from attnbench.report.labels import cell_label, printable, setting, varying_keys
from attnbench.report.table import Table
from attnbench.results.ranking import partition
from attnbench.results.record import Cell, Point, Results

_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "attnbench",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
}
_LINES = ("-", "--", ":", "-.")
_SERIES_IN_A_CHART = 12
_ROWS_IN_A_CHART = 30
_STEPS_IN_A_TRACE = 300
_POINTS_OF_A_LOSS = 25

Looks = dict[str, Look]


class Chart:
    def __init__(self, caption: str) -> None:
        self.caption, self.svg = caption, ""


@contextmanager
def _axes(
    chart: Chart, x: str, y: str, *, log_x: bool = False, from_zero: bool = True, height: float = 3.1
) -> Iterator[Any]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text
        figure = Figure(figsize=(5.2, height))
        axes = figure.subplots()
        axes.set(xlabel=printable(x), ylabel=y, xscale="log" if log_x else "linear", axisbelow=True)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: numbers.scaled(value) if value > 0 else "0"))
        yield axes
        if from_zero:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, handlelength=3)
        text = io.StringIO()
        figure.savefig(
            text, format="svg", bbox_inches="tight", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
        chart.svg = text.getvalue()[text.getvalue().index("<svg") :]


def _style(cell: Cell, looks: Looks) -> dict[str, Any]:
    look = looks[cell.config.attention_name]
    return {"color": look.colour, "marker": look.marker, "mfc": look.colour if cell.is_compiled else "white"}


def _label(text: str) -> str:
    return printable(text).lstrip("_")[:70]  # matplotlib hides labels that start with an underscore


def _memory(unit: int, cell: Cell) -> float:
    return ((cell.metrics and cell.metrics.peak_memory_bytes) or 0) / unit


def _memory_axis(cells: Iterable[Cell]) -> tuple[str, int]:
    """Give its title, and its unit in bytes."""
    is_large = any(_memory(2**30, cell) >= 1 for cell in cells)
    return ("peak memory, GiB", 2**30) if is_large else ("peak memory, MiB", 2**20)


def speed_against_memory(table: Table, looks: Looks) -> Chart | None:
    points = [(row.cell, m) for row in table.rows if (m := row.cell.metrics) and m.peak_memory_bytes]
    if len(points) < 2:
        return None
    chart = Chart("Speed against memory. Hollow marks are eager, filled ones compiled. The axes do not start at zero.")
    named = set()
    axis, unit = _memory_axis(cell for cell, _ in points)
    with _axes(chart, axis, "tokens/s" if table.unit == "tokens" else "it/s", from_zero=False) as axes:
        for cell, metrics in points:
            name = cell.config.attention_name
            label = None if name in named else _label(name)
            axes.plot(_memory(unit, cell), metrics.speed(table.unit), ls="", ms=7, label=label, **_style(cell, looks))
            named.add(name)
        axes.margins(0.12)
    return chart


def ratios_to_the_fastest(table: Table, looks: Looks) -> Chart | None:
    """One line for each row, so that rows which are a percent apart can be told apart."""
    points = [(row.cell, row.cell.metrics) for row in table.rows if row.cell.metrics][:_ROWS_IN_A_CHART]
    if len(points) < 2:
        return None
    chart = Chart("Speed as a share of the fastest row's, with each row's 95% interval.")
    with _axes(chart, "% of the fastest", "", from_zero=False, height=max(2.0, 0.6 + 0.21 * len(points))) as axes:
        for place, (cell, metrics) in enumerate(points):
            share = 100 * metrics.speed(table.unit) / table.fastest
            ends = [min(150, share * end / metrics.it_per_s) for end in metrics.it_per_s_ci or ()]
            axes.plot(ends, [-place] * len(ends), lw=1, color=looks[cell.config.attention_name].colour)
            axes.plot(share, -place, ls="", ms=6, **_style(cell, looks))
        labels = [
            _label(cell_label(cell.config, table.keys)) + (", different function" if cell.different_function else "")
            for cell, _ in points
        ]
        axes.set_yticks(range(0, -len(points), -1), labels)
    return chart


def step_times(table: Table, looks: Looks) -> Chart | None:
    cells = [row.cell for row in table.rows if row.cell.metrics]
    if not cells:
        return None
    cut = f" Only the {_SERIES_IN_A_CHART} fastest rows." if len(cells) > _SERIES_IN_A_CHART else ""
    chart = Chart(f"Every timed step, trial after trial.{cut}")
    with _axes(chart, "step", "ms", from_zero=False) as axes:
        for cell in cells[:_SERIES_IN_A_CHART]:
            steps = [ms for trial in cell.trials for ms in trial.step_ms]
            stride = math.ceil(len(steps) / _STEPS_IN_A_TRACE)
            starts = range(0, len(steps), stride)
            slowest = [max(steps[start : start + stride]) for start in starts]  # so that no stall is thinned out
            label = _label(cell_label(cell.config, table.keys))
            axes.plot(starts, slowest, lw=1, ms=5, markevery=0.2, label=label, **_style(cell, looks))
    return chart


def losses(results: Results, looks: Looks) -> Iterator[Chart]:
    trained = [(cell, cell.fit) for cell in results.cells if cell.fit]
    keys = varying_keys(cell.config for cell in results.cells) if trained else []
    for start in range(0, len(trained), _SERIES_IN_A_CHART):
        part = [
            (cell, _smoothed(fit.curve), fit.validation) for cell, fit in trained[start : start + _SERIES_IN_A_CHART]
        ]
        # The first fall is so deep that it would flatten all that follows.
        shown = [point.loss for _, curve, marks in part for point in (*curve[len(curve) // 10 :], *marks)]
        for field, x in (("step", "step"), ("seconds", "seconds of training")):
            chart = Chart(f"Loss over {x}, past its first fall. Lines are means in training, and marks validation.")
            uses = Counter[str]()
            with _axes(chart, x, "loss", from_zero=False) as axes:
                for cell, curve, marks in part:
                    name = cell.config.attention_name
                    style = _style(cell, looks) | {"ls": _LINES[uses[name] % len(_LINES)], "lw": 1.1}
                    uses[name] += 1
                    for points, extra in ((curve, {"marker": ""}), (marks, {"ls": "", "zorder": 3})):
                        axes.plot([getattr(p, field) for p in points], [p.loss for p in points], **style | extra)
                    axes.plot([], [], label=_label(cell_label(cell.config, keys)), **style)
                if shown and (spread := max(shown) - min(shown)):
                    axes.set_ylim(min(shown) - spread / 10, max(shown) + spread / 2)
            yield chart


def _smoothed(curve: list[Point]) -> list[Point]:
    """Average the losses over stretches of steps, since one batch's scatters more than two models differ."""
    stride = max(1, len(curve) // _POINTS_OF_A_LOSS)
    stretches = [curve[start : start + stride] for start in range(0, len(curve), stride)]
    return [each[-1].model_copy(update={"loss": fmean(point.loss for point in each)}) for each in stretches]


Line = tuple[str, list[Cell]]  # its label, and its points


def curves(results: Results, looks: Looks) -> Iterator[Chart]:
    """Speed and memory over each number that the run sweeps."""
    drawn = [cell for cell in results.cells if cell.metrics or cell.status == "oom"]
    for cells in partition(drawn, lambda cell: cell.part or "").values():
        yield from _curves(cells, looks)


def _curves(cells: list[Cell], looks: Looks) -> Iterator[Chart]:
    varying = varying_keys(cell.config for cell in cells)
    pairs = {(cell.config.data.seq_len, cell.config.data.batch_size) for cell in cells}
    if "data.seq_len" in varying and len(pairs) == len({length for length, _ in pairs}):
        varying = [key for key in varying if key != "data.batch_size"]  # it follows the length
    for key in sorted(varying, key=lambda key: key != "data.seq_len"):  # a report has room for only the first
        along = [cell for cell in cells if _number(cell, key) is not None]
        others = [other for other in varying if other != key]
        series = partition(along, lambda cell, others=others: cell_label(cell.config, others))  # type: ignore[misc]
        lines = [
            (label, sorted(row, key=lambda c: _number(c, key) or 0)) for label, row in series.items() if len(row) > 1
        ]
        for part in _rivals_together(lines, [other for other in others if other != "attention"]):
            yield _curve(key, "tokens/s", part, looks, lambda cell: cell.metrics and cell.metrics.tokens_per_s)
            axis, unit = _memory_axis(cell for _, row in part for cell in row)
            yield _curve(key, axis, part, looks, partial(_memory, unit))


def _rivals_together(lines: list[Line], keys: list[str]) -> Iterator[list[Line]]:
    """Split the lines among charts, so that backends with the same other settings share one."""
    chart: list[Line] = []
    for rivals in partition(lines, lambda line: str([setting(line[1][0].config, key) for key in keys])).values():
        if chart and len(chart) + len(rivals) > _SERIES_IN_A_CHART:
            yield chart
            chart = []
        chart += rivals
        while len(chart) > _SERIES_IN_A_CHART:
            yield chart[:_SERIES_IN_A_CHART]
            chart = chart[_SERIES_IN_A_CHART:]
    yield from filter(None, [chart])


def _number(cell: Cell, key: str) -> float | None:
    value = setting(cell.config, key)
    if key.endswith(".grid") and value:
        return float(math.prod(value))
    return float(value) if type(value) in (int, float) else None


def _curve(key: str, y: str, lines: list[Line], looks: Looks, value: Callable[[Cell], Any]) -> Chart:
    ticks = sorted({_number(cell, key) or 0 for _, row in lines for cell in row})
    failed = any(cell.status == "oom" for _, row in lines for cell in row)
    chart, uses = Chart(f"{y} over {key}." + " A cross on the axis is out of memory." * failed), dict[str, int]()
    with _axes(chart, key, y, log_x=ticks[0] > 0 and ticks[-1] > 4 * ticks[0]) as axes:
        for number, (label, row) in enumerate(lines):
            name, style = row[0].config.attention_name, _style(row[0], looks)
            uses[name] = uses.get(name, -1) + 1
            measured = [cell for cell in row if cell.metrics]
            xs = [_number(cell, key) for cell in measured]
            axes.plot(xs, list(map(value, measured)), ls=_LINES[uses[name] % len(_LINES)], label=_label(label), **style)
            full = [_number(cell, key) for cell in row if cell.status == "oom"]
            height = [0.02 + 0.012 * number] * len(full)
            axes.plot(full, height, "x", ms=8, mew=2, color=style["color"], transform=axes.get_xaxis_transform())
        ticks = ticks[:: math.ceil(len(ticks) / 8)]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
    return chart
