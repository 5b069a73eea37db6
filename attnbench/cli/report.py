"""`attnbench report`."""

import json
import sys
from pathlib import Path

from attnbench.report.flat import as_csv
from attnbench.report.labels import printable
from attnbench.report.markdown import markdown
from attnbench.results.record import Results
from attnbench.results.shards import merged
from attnbench.results.store import load, write_whole


def report_runs(paths: list[Path], format: str, out: Path | None) -> None:
    runs = merged([load(path) for path in paths])
    text = _text(runs, format)
    if out is None and format == "html":
        folder = paths[0] if paths[0].is_dir() else paths[0].parent
        out = folder / ("report.html" if len(paths) == 1 else "merged-report.html")
    if out is None:
        sys.stdout.write(text)
    else:
        write_whole(out, text)
        print(printable(f"Report: {out}"))


def _text(runs: list[Results], format: str) -> str:
    if format == "html":
        from attnbench.report.html import render  # matplotlib takes a second to import

        return render(runs)
    if format == "json":
        dumps = [run.model_dump(mode="json") for run in runs]
        return json.dumps(dumps[0] if len(dumps) == 1 else {"runs": dumps}, indent=1) + "\n"
    return markdown(runs) if format == "md" else as_csv(runs)
