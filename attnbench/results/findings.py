"""What stands out about a cell, with its evidence."""

from attnbench.results.record import Finding, Results


def add_findings(results: Results) -> None:
    for cell in results.cells:
        noises = [trial.noise for trial in cell.trials if trial.noise]
        cell.findings = (
            [Finding(kind="noisy", message=f"{len(noises)} of {len(cell.trials)} trials: {noises[0]}")]
            if noises
            else []
        )
