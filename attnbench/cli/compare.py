"""`attnbench compare`."""

import re
from pathlib import Path

from rich.console import Console

from attnbench import numbers
from attnbench.errors import InputError
from attnbench.report.changes import change_grid, context_lines
from attnbench.report.terminal import print_grid, say
from attnbench.results.compare import changes
from attnbench.results.store import load


def percentage(text: str, option: str) -> float:
    # A bare 0.5 could be half a percent, or half.
    if not (match := re.fullmatch(r"(\d{1,2}(?:\.\d*)?|\.\d+) ?%|0", text.strip())):
        raise InputError(f'{option}: write a percentage below 100 with its sign, as in 3%, not "{text}"')
    return float(match[1] or 0) / 100


def print_changes(old_path: Path, new_path: Path, fail_slower: str, run_noise: str) -> int:
    limits = percentage(fail_slower, "--fail-slower"), percentage(run_noise, "--run-noise")
    old, new = load(old_path), load(new_path)
    if not (found := changes(old, new, *limits)):
        raise InputError(
            f"no cell of {new_path} has the settings of a cell of {old_path}. Run the same config for both"
        )
    console = Console()
    print_grid(console, change_grid(found))
    for line in context_lines(old, new, found):
        say(console, line, "yellow" if line.startswith("Warning") else "")
    regressions = sum(change.regression for change in found)
    summary = f"{numbers.counted(regressions, 'regression')} in {numbers.counted(len(found), 'cell')}."
    say(console, summary, "bold red" if regressions else "bold green")
    return int(regressions > 0)
