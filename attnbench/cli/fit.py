"""`attnbench fit`."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from attnbench.cli.progress import TerminalProgress
from attnbench.cli.run import interrupted, write_report
from attnbench.cli.signals import terminating_as_interrupt
from attnbench.config.experiment import Experiment
from attnbench.config.launch import launched_rank
from attnbench.errors import InputError
from attnbench.report.terminal import print_results, say
from attnbench.sweep.fitting import fit_experiment, follow
from attnbench.sweep.folder import RunFolder


def fit_and_print(config: str, overrides: Sequence[str], out: Path | None) -> int:
    rank = launched_rank()
    if rank and not any(argument.startswith("devices=") for argument in overrides):
        overrides = [*overrides, f"devices={rank.per_node}"]
    command = shlex.join(["attnbench", "fit", config, *overrides])
    experiment = Experiment(config, overrides)
    experiment.require_fit(rank)
    if rank and not out:
        raise InputError(f"under {rank.launcher}, give --out: a folder that all nodes share")
    folder = RunFolder(out) if out else RunFolder.unused(f"{experiment.name}-fit")
    console, errors = Console(), Console(stderr=True)
    try:
        with TerminalProgress(errors) as progress, terminating_as_interrupt():
            if rank and rank.index:
                if failure := follow(experiment, folder, rank):
                    say(errors, f"rank {rank.index}: {failure.status}: {failure.reason}")
                return int(failure is not None)
            results = fit_experiment(experiment, folder, command, progress, rank)
    except KeyboardInterrupt:
        return interrupted(errors, command, folder, rank.launcher if rank else None)
    print_results(console, results)
    say(console, f"Checkpoints and logs: {folder.path / 'training'}")
    say(console, f"Report: {write_report(results, folder)}")
    return int(not any(cell.status == "ok" for cell in results.cells))
