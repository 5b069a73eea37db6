"""Makes the docs' tables and the picture of a report from the results that are stored in docs/stored/.

python docs/figures.py             # writes them anew
python docs/figures.py runs/gpt2   # stores that run as gpt2.json first

A run is refused if it was cut short, has a crashed row or one with fewer than three trials, or if its recommended row
waits for the host, which can hide the best kernel. A search may wait, since it ranks the remedies for that too. A row
that it has given up keeps its one trial, and its table says so.

In a page, all between one of these lines and <!-- end --> is written anew:

<!-- stored: NAME -->                the run's command, its ranking and its recommendation
<!-- stored: NAME; without A, B -->  the same, less the columns A and B
<!-- table: NAME -->                 the command and the ranking alone; it takes `without` too
<!-- headline: NAME -->              only the speeds
<!-- gains: NAME ... -->             a row for each script's run, with what it gains
<!-- answer: NAME -->                a script's answer, as the terminal begins it
<!-- winners: NAME ... -->           one table of the operator's times in all those runs
<!-- compiles: NAME -->              which backends compiled as one graph, under each model
<!-- versions: NAME -->              the software that it was measured with, which all GPU runs must share
"""

import argparse
import re
import shutil
import subprocess
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from attnbench.errors import InputError
from attnbench.numbers import significant, size
from attnbench.report.advice import WAITING, answers
from attnbench.report.html.page import render
from attnbench.report.markdown import escape, grid_lines
from attnbench.report.sheets import sheets
from attnbench.report.table import Grid
from attnbench.report.terminal import aligned, command_lines
from attnbench.results import store
from attnbench.results.ranking import partition, standings_of
from attnbench.results.record import Cell, Results

DOCS = Path(__file__).parent
STORED = DOCS / "stored"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.rglob("*.md"))]
PICTURED = "char_gpt"
SCRIPTS = {"mingpt": "minGPT", "llmc": "llm.c", "nanogpt": "nanoGPT", "patchtst": "PatchTST"}  # by their stored runs

_REGION = re.compile(
    r"^(<!-- (\w+): ([\w -]+)(?:; without ([\w /,]+))? -->\n).*?^<!-- end -->$", re.DOTALL | re.MULTILINE
)
_FOLDERS = re.compile(r"(?<![\w./:~)-])/(?:[\w.+@-]+/)+")  # those of an absolute path
_LEAST_TRIALS = 3
_WITHOUT_SPEEDS = "compile_matrix"  # no page may show this run's speeds, so they need not be fit to rank


def objections(results: Results) -> list[str]:
    """Why a run should not be published."""
    found = []
    if any(cell.status in ("pending", "timeout") for cell in results.cells):
        found.append("it was cut short")
    if any(cell.status == "crashed" for cell in results.cells):
        found.append("a row crashed")
    if results.name == _WITHOUT_SPEEDS:
        return found
    if any(cell.metrics and not cell.given_up and len(cell.trials) < _LEAST_TRIALS for cell in results.cells):
        found.append(f"a row has fewer than {_LEAST_TRIALS} trials")
    if any(cell.builds_on for cell in results.cells):  # a search
        return found
    for standing in standings_of(results).values():
        if any(finding.kind in WAITING for finding in standing.recommended.findings):
            found.append(f"the recommended {standing.recommended.config.attention_name} waits for the host")
    return found


def only_the_part(results: Results, part: str) -> Results:
    """Its cells keep the verdicts that they got in the whole run."""
    if not (cells := [cell for cell in results.cells if cell.part == part]):
        raise InputError(f"{results.name} has no part {part}")
    groups = {cell.group for cell in cells}
    standings = {group: standing for group, standing in (results.standings or {}).items() if group in groups}
    return results.model_copy(update={"cells": cells, "standings": standings})


def to_store(run: Path, part: str | None) -> tuple[Path, Results]:
    """The file for a run's folder, and what goes into it. Raises InputError if that should not be published."""
    if not run.is_dir():
        raise InputError(f"{run} is not a run's folder")
    results, name = store.load(run), run.resolve().name
    if part:
        results, name = only_the_part(results, part), f"{name}_{part}"
    file, against = STORED / f"{name}.json", objections(results)
    if file.exists() and (before := store.load(file).environment.device).type != results.environment.device.type:
        against.append(f"it would replace a run on {before.name}; delete {file.name} if that is meant")
    if against:
        raise InputError(f"{run}: {'; '.join(against)}")
    return file, results


def without_the_machine(results: Results) -> str:
    """As JSON, with no folder's name and not the card's serial number."""
    results = results.model_copy(deep=True)
    results.environment.device.uuid = None
    return _FOLDERS.sub("", results.model_dump_json()) + "\n"


def commands(*runs: Results) -> list[str]:
    return ["```sh", *("\n".join(command_lines(results.command, 120)).lstrip() for results in runs), "```", ""]


def table(results: Results, without: Sequence[str] = ()) -> str:
    """The command and the ranking, for a page that asks something else than which row to use."""
    shown, lines = sheets(results), commands(results)
    if unknown := set(without).difference(*(sheet.table.grid.headings for sheet in shown)):
        raise InputError(f"{results.name} has no column {unknown.pop()}")
    for sheet in shown:
        lines += grid_lines(sheet.table.grid.without(without))
    return "\n".join(lines)


def ranking(results: Results, without: Sequence[str] = ()) -> str:
    advice = [textwrap.fill(escape(answer.text), 120) + "\n" for answer in answers(results, sheets(results))]
    return "\n".join([table(results, without), *advice])


def versions(results: Results) -> str:
    environment = results.environment
    software = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    driver = f", driver {environment.driver}" if environment.driver else ""
    return textwrap.fill(escape(f"Measured with {software}{driver}."), 120) + "\n"


def headline(results: Results) -> str:
    """Only the speeds, for a page that links to the whole ranking."""
    (sheet,) = sheets(results)
    grid = sheet.table.grid
    return "\n".join(grid_lines(grid.without(set(grid.headings) - {"attention", "it/s", "vs baseline"}))[2:])


def answer(results: Results) -> str:
    (found,) = answers(results, sheets(results))
    if not (grid := found.changes):
        raise InputError(f"{results.name} recommends no change")
    return "\n".join(["```text", textwrap.fill(found.text, 120), "", *aligned([grid.headings, *grid.rows]), "```", ""])


def gains(*runs: Results, names: Sequence[str]) -> str:
    headings = ["script", "device", "gain at its own precision", "gain in bf16", "memory", "time to the answer"]
    return "\n".join(grid_lines(Grid("", headings, list(map(_gains_of, names, runs)))))


def _gains_of(name: str, results: Results) -> list[str]:
    (standing,) = standings_of(results).values()
    own, lower = standing.recommended, standing.in_lower_precision
    as_is = next(cell for cell in results.cells if cell.id == own.baseline)
    ratios = [f"{cell.vs_baseline.ratio:.2f}×" if cell and cell.vs_baseline else "" for cell in (own, lower)]
    peaks = (cell.metrics.peak_memory_bytes for cell in (as_is, lower or own) if cell.metrics)
    memory = " → ".join(dict.fromkeys(size(peak) for peak in peaks if peak))
    minutes = f"{sum(results.timeline.values()) / 60:.1f} min"
    return [SCRIPTS.get(name, name), results.environment.device.name, *ratios, memory, minutes]


def winners(*runs: Results) -> str:
    """A row for each group and a column for each backend: the fastest one's time, and the others' as multiples."""
    groups = [standing for results in runs for standing in standings_of(results).values()]
    names = list(dict.fromkeys(cell.config.attention_name for results in runs for cell in results.cells))
    lines = [
        "| pattern | sequences × tokens | heads × channels | " + " | ".join(names) + " |",
        "|---" * (3 + len(names)) + "|",
    ]
    for standing in groups:
        best, data, op = standing.best, standing.best.config.data, standing.best.config.op
        assert best.metrics
        assert op
        entries = {best.config.attention_name: f"**{significant(best.metrics.step_ms)} ms**"}
        for cell, verdict in standing.others:
            assert cell.metrics
            times = f"{cell.metrics.step_ms / best.metrics.step_ms:.2f}×"
            entries[cell.config.attention_name] = times if verdict == "slower" else f"**{times}**"
        labels = [best.part or "", f"{data.batch_size} × {data.seq_len}", f"{op.heads} × {op.head_dim}"]
        lines.append("| " + " | ".join([*labels, *(entries.get(name, "") for name in names)]) + " |")
    return "\n".join([*commands(*runs), *lines, ""])


def compiles(results: Results) -> str:
    """A row for each backend and a column for each model, blank where the backend does not take its attention."""
    models = list(dict.fromkeys(cell.config.model.name for cell in results.cells if cell.config.model))
    rows = []
    for name, cells in partition(results.cells, lambda cell: cell.config.attention_name).items():
        outcomes = {cell.config.model.name: _as_one_graph(cell) for cell in cells if cell.config.model}
        if any(outcomes.values()):
            rows.append([name, *(outcomes.get(model, "") for model in models)])
    return "\n".join([*commands(results), *grid_lines(Grid("", ["attention", *models], rows))])


def _as_one_graph(cell: Cell) -> str:
    if cell.status != "ok" or not cell.compile:
        return "" if cell.status == "unsupported" else cell.status
    if not cell.compile.fullgraph:
        return "no"
    return "yes" if cell.compile.cuda_graphs else "no CUDA graphs"


_WRITERS: dict[str, Callable[..., str]] = {
    "stored": ranking,
    "table": table,
    "headline": headline,
    "gains": gains,
    "answer": answer,
    "winners": winners,
    "compiles": compiles,
    "versions": versions,
}


def current(page: Path) -> str:
    """The page, with each region between a `<!-- KIND: NAME ... -->` and its `<!-- end -->` written anew."""

    def region(found: re.Match[str]) -> str:
        runs = [store.load(STORED / f"{name}.json") for name in found[3].split()]
        if found[2] != "compiles" and any(results.name == _WITHOUT_SPEEDS for results in runs):
            raise InputError(f"{page.name}: the speeds of {_WITHOUT_SPEEDS} rank nothing")
        options = {"without": found[4].split(", ")} if found[4] else {}
        options |= {"names": found[3].split()} if found[2] == "gains" else {}
        return f"{found[1]}\n{_WRITERS[found[2]](*runs, **options)}\n<!-- end -->"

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
    parser.add_argument("--part", help="store only this part, as NAME_PART.json")
    arguments = parser.parse_args()
    if not (chromium := shutil.which("chromium")):
        parser.error("the picture needs chromium on the PATH")
    if arguments.part and not arguments.runs:
        parser.error("--part needs a run to take it from")
    try:
        accepted = [to_store(run, arguments.part) for run in arguments.runs]
    except InputError as error:
        parser.error(f"nothing is stored: {error}")
    for file, results in accepted:
        file.write_text(without_the_machine(results), encoding="utf-8")
    for page in PAGES:
        page.write_text(current(page), encoding="utf-8")
    draw_report(chromium)


if __name__ == "__main__":
    main()
