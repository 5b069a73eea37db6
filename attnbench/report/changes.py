"""What `attnbench compare` prints."""

from pathlib import Path

from attnbench import numbers
from attnbench.report.labels import cell_label, varying_keys
from attnbench.report.table import Grid, speeds_or_statuses
from attnbench.results.compare import Change, differences
from attnbench.results.record import Results

_HARDWARE = ("device", "power limit", "threads")


def change_grid(found: list[Change]) -> Grid:
    keys = varying_keys(change.new.config for change in found)
    rows = [[cell_label(change.new.config, keys), *_figures(change), "; ".join(_remarks(change))] for change in found]
    return Grid("New against old", ["cell", "tok/s", "change (interval)", "memory", ""], rows)


def _figures(change: Change) -> list[str]:
    old, new = change.old, change.new
    speeds = speeds_or_statuses([old, new])
    peaks = [numbers.size(size) for cell in (old, new) if cell.metrics and (size := cell.metrics.peak_memory_bytes)]
    ratio = ""
    if speed := change.speed:
        interval = f"{speed.ci[0] - 1:+.1%} to {min(speed.ci[1] - 1, 99):+.1%}" if speed.ci else "one trial, so none"
        ratio = f"{speed.ratio - 1:+.1%} ({interval})"
    return [" → ".join(speeds), ratio, " → ".join(peaks) if len(peaks) == 2 else ""]


def _remarks(change: Change) -> list[str]:
    remarks = ["REGRESSION"] if change.regression else []
    if change.speed and change.speed.verdict in ("faster", "slower") and not change.regression:
        remarks.append(change.speed.verdict)
    if change.new.status != change.old.status and change.new.reason:
        remarks.append(change.new.reason)
    if change.speed and change.old.kernel_family != change.new.kernel_family:
        remarks.append(f"kernels: {change.old.kernel_family or 'unfused'} → {change.new.kernel_family or 'unfused'}")
    if any(trial.noise for cell in (change.old, change.new) for trial in cell.trials):
        remarks.append("noisy")
    return remarks + [f"new graph break at {event.where} ({event.reason})" for event in change.new_breaks]


def context_lines(old: Results, new: Results, found: list[Change]) -> list[str]:
    lines = [
        f"Warning: the {name} differs ({a} → {b}), so this compares machines."
        if name in _HARDWARE
        else f"{name}: {a} → {b}"
        for name, (a, b) in differences(old.environment, new.environment).items()
    ]
    old_device, new_device = old.environment.device, new.environment.device
    if old_device.name == new_device.name and old_device.uuid != new_device.uuid:
        lines.append("Warning: this is another card of the same model. Cards can differ by a few percent.")
    before, after = (
        {Path(name).name: digest for name, digest in run.environment.sources.items()} for run in (old, new)
    )
    if edited := sorted(name for name in before.keys() & after.keys() if before[name] != after[name]):
        lines.append(f"Changed in between: {', '.join(edited)}.")
    if any(change.speed and not change.speed.ci for change in found):
        lines.append("Warning: cells with one trial have no interval, so no slowdown of theirs counts as a regression.")
    for name, results in (("old", old), ("new", new)):
        if extra := len(results.cells) - len(found):
            lines.append(f"Only in the {name} run: {numbers.counted(extra, 'cell')}.")
    return lines
