"""`attnbench.run` and `attnbench.load`, for notebooks and scripts."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

from attnbench.cli.commands import write_report
from attnbench.cli.progress import TerminalProgress
from attnbench.config.experiment import Experiment
from attnbench.report.flat import records
from attnbench.report.markdown import markdown
from attnbench.results import store
from attnbench.results.record import Results
from attnbench.runner.folder import RunFolder
from attnbench.runner.run import run_experiment


class Run(Results):
    """The contents of results.json, as attributes. A notebook shows it as its tables."""

    def rows(self) -> list[dict[str, Any]]:
        """One flat record for each cell, as in the CSV: `pandas.DataFrame(run.rows())`."""
        return records(self)

    def _repr_markdown_(self) -> str:
        return markdown([self])


def load(path: str | Path) -> Run:
    """The run in a folder."""
    return Run.model_construct(**dict(store.load(path)))


def run(config: str | Path | Mapping[str, Any], *overrides: str, out: str | Path | None = None) -> Run:
    """As `attnbench run`. `config` may also be a dict. Bad input raises InputError."""
    experiment = Experiment(config, overrides)
    folder = RunFolder(Path(out)) if out else RunFolder.unused(experiment.name)
    if isinstance(config, Mapping):
        command = f"attnbench.run({', '.join(map(repr, (dict(config), *overrides)))})"
    else:
        command = shlex.join(["attnbench", "run", str(config), *overrides])
    with TerminalProgress(Console(stderr=True)) as progress:
        write_report(run_experiment(experiment, folder, command, progress), folder)
    return load(folder.path)
