"""`attnbench run`."""

import shlex
from pathlib import Path

from rich.console import Console

from attnbench import numbers
from attnbench.cli.progress import TerminalProgress
from attnbench.cli.signals import terminating_as_interrupt
from attnbench.config.experiment import Experiment
from attnbench.report.labels import setting, show, varying_keys
from attnbench.report.terminal import aligned, print_results, say
from attnbench.results.record import Results, Shard
from attnbench.results.shards import cells_of_shard
from attnbench.results.store import write_whole
from attnbench.sweep.folder import RunFolder
from attnbench.sweep.runner import run_experiment
from attnbench.sweep.survey import refusals, survey

_INTERRUPTED = 130


def write_report(results: Results, folder: RunFolder) -> Path:
    from attnbench.report import html  # matplotlib takes a second to import, and a bad config should fail at once

    write_whole(file := folder.path / html.FILE_NAME, html.render([results]))
    return file


def interrupted(console: Console, command: str, folder: RunFolder, launcher: str | None = None) -> int:
    again = f"the same command under {launcher}" if launcher else f"{command} --out {shlex.quote(str(folder.path))}"
    say(console, f"Interrupted. To go on: {again}")
    return _INTERRUPTED


def run_and_print(experiment: Experiment, out: Path | None, command: str, strict: bool, shard: Shard | None) -> int:
    name = f"{experiment.name}-shard{shard.index}of{shard.count}" if shard else experiment.name
    folder = RunFolder(out) if out else RunFolder.unused(name)
    console, errors = Console(), Console(stderr=True)
    try:
        with TerminalProgress(errors) as progress, terminating_as_interrupt():
            results = run_experiment(experiment, folder, command, progress, shard)
    except KeyboardInterrupt:
        return interrupted(errors, command, folder)
    print_results(console, results)
    say(console, f"Report: {write_report(results, folder)}")
    ok = [cell.status == "ok" for cell in results.cells]
    return 0 if (all(ok) if strict else any(ok)) else 1


def list_cells(experiment: Experiment, strict: bool, shard: Shard | None) -> int:
    found = survey(experiment)
    cells = cells_of_shard(found.plan.cells, shard) if shard else found.plan.cells
    refused = refusals(found, cells, TerminalProgress(Console(stderr=True)))
    keys = list(dict.fromkeys(["attention", "compile.mode", *varying_keys(cell.config for cell in cells)]))
    rows = [["id", *keys, ""]]
    for cell in cells:
        refusal = refused.get(cell.id)
        outcome = f"{refusal.status}: {refusal.reason}" if refusal else "would run"
        rows.append([cell.id, *(show(setting(cell.config, key)) for key in keys), outcome])
    console = Console()
    for line in aligned(rows):
        say(console, line)
    scaled = ", scaled down by `on_cpu`" if found.plan.scaled_down else ""
    device = found.environment.device.name
    say(console, f"{len(cells) - len(refused)} of {numbers.counted(len(cells), 'cell')} would run on {device}{scaled}.")
    return int(strict and bool(refused))
