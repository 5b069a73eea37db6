"""`attnbench run`."""

import shlex
from pathlib import Path

from rich.console import Console

from attnbench.cli.progress import TerminalProgress
from attnbench.config.experiment import Experiment
from attnbench.report import numbers
from attnbench.report.labels import setting, show, varying_keys
from attnbench.report.terminal import aligned, print_results, say
from attnbench.results.store import FILE_NAME
from attnbench.sweep.folder import RunFolder
from attnbench.sweep.runner import run_experiment
from attnbench.sweep.survey import refusals, survey

_INTERRUPTED = 130


def run_and_print(experiment: Experiment, out: Path | None, command: str, strict: bool) -> int:
    folder = RunFolder(out) if out else RunFolder.unused(experiment.name)
    console, errors = Console(), Console(stderr=True)
    try:
        with TerminalProgress(errors) as progress:
            results = run_experiment(experiment, folder, command, progress)
    except KeyboardInterrupt:
        say(errors, f"Interrupted. To go on: {command} --out {shlex.quote(str(folder.path))}")
        return _INTERRUPTED
    print_results(console, results)
    say(console, f"Results: {folder.path / FILE_NAME}")
    ok = [cell.status == "ok" for cell in results.cells]
    return 0 if (all(ok) if strict else any(ok)) else 1


def list_cells(experiment: Experiment, strict: bool) -> int:
    found = survey(experiment)
    cells, refused = found.plan.cells, refusals(found)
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
