"""`attnbench.run` and `attnbench.load`, for notebooks and scripts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

from attnbench.config.experiment import Experiment
from attnbench.errors import require_a_platform_with_fork
from attnbench.report.flat import records
from attnbench.report.markdown import markdown
from attnbench.report.progress import Progress
from attnbench.results import store
from attnbench.results.record import Results
from attnbench.results.store import write_whole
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
    """Do what `attnbench run` does. `config` may also be a dict. Bad input raises InputError."""
    require_a_platform_with_fork()
    experiment = Experiment(config, overrides)
    folder = RunFolder(Path(out)) if out else RunFolder.unused(experiment.name)
    with Progress(Console(stderr=True)) as progress:
        write_report(run_experiment(experiment, folder, progress), folder)
    return load(folder.path)


def write_report(results: Results, folder: RunFolder) -> Path:
    from attnbench.report.html import page  # matplotlib takes a second to import, and a bad config should fail at once

    write_whole(file := folder.path / page.FILE_NAME, page.render([results]))
    return file
