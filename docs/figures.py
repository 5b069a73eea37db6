"""Makes the docs' tables and the picture of a report from the results that are stored in docs/stored/.

python docs/figures.py             # writes them anew
python docs/figures.py runs/gpt2   # stores that run as gpt2.json first
"""

import argparse
import re
import shutil
import subprocess
import tempfile
import textwrap
from pathlib import Path

from attnbench.report.advice import WAITING, answers
from attnbench.report.html.page import render
from attnbench.report.markdown import escape, grid_lines
from attnbench.report.sheets import sheets
from attnbench.report.terminal import command_lines
from attnbench.results import store
from attnbench.results.ranking import standings_of
from attnbench.results.record import Results

DOCS = Path(__file__).parent
STORED = DOCS / "stored"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]
PICTURED = "train"

_REGION = re.compile(r"^(<!-- (stored|headline): ([\w-]+) -->\n).*?^(<!-- end -->)$", re.DOTALL | re.MULTILINE)
_FOLDERS = re.compile(r"(?<![\w./:~)-])/(?:[\w.+@-]+/)+")  # those of an absolute path
_LEAST_TRIALS = 3


def objections(results: Results, *, host_bound: bool = False) -> list[str]:
    """Why a run should not be published. With `host_bound`, it is meant to show rows that wait."""
    found = []
    if any(cell.status in ("pending", "timeout") for cell in results.cells):
        found.append("it was cut short")
    if any(cell.metrics and len(cell.trials) < _LEAST_TRIALS for cell in results.cells):
        found.append(f"a row has fewer than {_LEAST_TRIALS} trials")
    for standing in standings_of(results).values():
        if not host_bound and any(finding.kind in WAITING for finding in standing.recommended.findings):
            found.append(f"the recommended {standing.recommended.config.attention_name} waits for the host")
    return found


def without_the_machine(results: Results) -> str:
    """As JSON, with no folder's name and not the card's serial number."""
    results = results.model_copy(deep=True)
    results.environment.device.uuid = None
    return _FOLDERS.sub("", results.model_dump_json()) + "\n"


def ranking(results: Results) -> str:
    shown, environment = sheets(results), results.environment
    lines = ["```sh", "\n".join(command_lines(results.command, 120)).lstrip(), "```", ""]
    for sheet in shown:
        lines += grid_lines(sheet.table.grid)
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    driver = f", driver {environment.driver}" if environment.driver else ""
    for text in (*(answer.text for answer in answers(results, shown)), f"Measured with {versions}{driver}."):
        lines += [textwrap.fill(escape(text), 120), ""]
    return "\n".join(lines)


def headline(results: Results) -> str:
    """Only the speeds, for a page that links to the whole ranking."""
    (sheet,) = sheets(results)
    grid = sheet.table.grid
    return "\n".join(grid_lines(grid.without(set(grid.headings) - {"attention", "it/s", "vs baseline"}))[2:])


def current(page: Path) -> str:
    """The page, with the named run's ranking between each `<!-- stored: NAME -->` and its `<!-- end -->`."""

    def region(found: re.Match[str]) -> str:
        write = ranking if found[2] == "stored" else headline
        return f"{found[1]}\n{write(store.load(STORED / f'{found[3]}.json'))}\n{found[4]}"

    return _REGION.sub(region, page.read_text(encoding="utf-8"))


def draw_report(chromium: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.html")
        report.write_text(render([store.load(STORED / f"{PICTURED}.json")]), encoding="utf-8")
        options = ["--headless", "--no-sandbox", "--hide-scrollbars", "--window-size=1200,900"]
        subprocess.run([chromium, *options, f"--screenshot={DOCS / 'report.png'}", report.as_uri()], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", type=Path, help="folders of runs to store, each under its own name")
    parser.add_argument("--host-bound", action="store_true", help="the runs are meant to show rows that wait")
    arguments = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        parser.error("the picture needs chromium on the PATH")
    for run in arguments.runs:
        results = store.load(run)
        if against := objections(results, host_bound=arguments.host_bound):
            parser.error(f"{run} is not stored: {'; '.join(against)}")
        (STORED / f"{run.name}.json").write_text(without_the_machine(results), encoding="utf-8")
    for page in PAGES:
        page.write_text(current(page), encoding="utf-8")
    draw_report(chromium)


if __name__ == "__main__":
    main()
