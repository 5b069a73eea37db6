"""`attnbench backends`."""

from rich.console import Console

from attnbench.cli.progress import TerminalProgress
from attnbench.report.terminal import aligned, say
from attnbench.sweep.survey import backend_reports


def print_backends(plugins: tuple[str, ...], check: bool) -> int:
    environment, reports = backend_reports("auto", plugins, check, TerminalProgress(Console(stderr=True)))
    rows = [["backend", "status", ""]]
    for name, report in reports.items():
        lines = [report.summary, report.features and f"supports: {', '.join(report.features)}", report.detail]
        first, *rest = (line for line in lines if isinstance(line, str) and line)
        rows += [[name, report.status, first], *(["", "", line] for line in rest)]
    console = Console()
    say(console, f"{environment.device.name} · torch {environment.versions['torch']}", "bold")
    for line in aligned(rows):
        say(console, line)
    return int(check and any(report.status in ("wrong", "crashed", "timeout") for report in reports.values()))
