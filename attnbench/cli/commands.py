"""What each command does and prints. `cli/__init__.py` holds their arguments."""

import errno
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from attnbench import numbers
from attnbench.api import write_report
from attnbench.attention.catalog import AS_IS
from attnbench.config.expand import as_is_rows
from attnbench.config.experiment import Experiment
from attnbench.config.secrets import hidden
from attnbench.errors import InputError
from attnbench.fit.roll_call import RollCall, is_told_to_train
from attnbench.fit.run import fit_experiment, follow, require_fit
from attnbench.interrupts import terminating_as_interrupt
from attnbench.processes.launchers import launched_rank
from attnbench.report.changes import change_grid, context_lines
from attnbench.report.commands import what_to_fill_in
from attnbench.report.flat import as_csv
from attnbench.report.labels import printable, shown_settings, varying_keys
from attnbench.report.markdown import markdown
from attnbench.report.progress import Progress
from attnbench.report.script_terminal import print_for_a_script
from attnbench.report.terminal import Output, aligned, print_results, say
from attnbench.results.compare import changes
from attnbench.results.ranking import partition
from attnbench.results.record import Invocation, Results, Shard
from attnbench.results.shards import cells_of_shard, merged
from attnbench.results.store import FILE_NAME, load, write_whole
from attnbench.runner import compile_cache
from attnbench.runner.folder import RunFolder, invocation_of
from attnbench.runner.machine import backend_reports, refusals, survey
from attnbench.runner.run import run_experiment
from attnbench.runner.state import source_of

_INTERRUPTED = 130


def interrupted(console: Console, again: str) -> int:
    say(console, f"Interrupted. To go on{what_to_fill_in(again, {})}: {again}")
    return _INTERRUPTED


def _shown_invocation(experiment: Experiment) -> Invocation:
    invocation = invocation_of(experiment)
    assert invocation
    return Invocation(**hidden(invocation.model_dump(), (cell.config for cell in experiment.early_cells)))


def run_and_print(experiment: Experiment, out: Path | None, strict: bool, shard: Shard | None) -> int:
    name = f"{experiment.name}-shard{shard.index}of{shard.count}" if shard else experiment.name
    folder = RunFolder(out) if out else RunFolder.unused(name)
    console, errors = Output(), Output(stderr=True)
    try:
        with Progress(errors) as progress, terminating_as_interrupt():
            results = run_experiment(experiment, folder, progress, shard)
    except KeyboardInterrupt:
        if (folder.path / FILE_NAME).exists():
            say(errors, f"Report so far: {write_report(load(folder.path), folder)}")
        return interrupted(errors, _shown_invocation(experiment).command("run", shard, folder.path))
    except (OSError, InputError) as error:
        cause = error if isinstance(error, OSError) else error.__cause__
        if not isinstance(cause, OSError) or cause.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        again = _shown_invocation(experiment).command("run", shard, folder.path)
        raise InputError(
            f"the disk is full, and what was saved before is intact. Free some, and go on: {again}"
        ) from None
    show = print_for_a_script if all(cell.config.script for cell in results.cells) else print_results
    show(console, results, [f"Report: {write_report(results, folder)}"])
    ok = [cell.status == "ok" for cell in results.cells]
    return 0 if (all(ok) if strict else any(ok)) else 1


def list_cells(experiment: Experiment, strict: bool, shard: Shard | None) -> int:
    found = survey(experiment)
    cells = cells_of_shard(found.plan.cells, shard) if shard else found.plan.cells
    refused = refusals(found, cells, Progress(Output(stderr=True)))
    unreachable = [cell for cell in cells if cell.id in refused and refused[cell.id].unreachable]
    for alike in partition(unreachable, lambda cell: source_of(cell.config)).values():
        added = as_is_rows(alike, experiment.folder)
        cells = [*cells, *(cell for cell in added if cell.id not in {other.id for other in cells})]
    parts = partition(cells, lambda cell: cell.part or "")
    mode = [] if all(cell.config.script for cell in cells) else ["compile.mode"]
    varying = (key for part in parts.values() for key in varying_keys(cell.config for cell in part))
    keys = list(dict.fromkeys(["attention", *mode, *varying]))
    rows = [["id", *(["part"] if any(parts) else []), *keys, ""]]
    for cell in (cell for part in parts.values() for cell in part):
        refusal = refused.get(cell.id)
        outcome = f"{refusal.status}: {refusal.reason}" if refusal else "would run"
        if cell.config.script and not refusal and cell.config.attention != AS_IS:
            outcome += ", if it can take the script's calls"
        rows.append([cell.id, *filter(None, [cell.part]), *shown_settings(cell.config, keys).values(), outcome])
    console = Output()
    for line in aligned(rows):
        say(console, line)
    if any(cell.search_is_due for cell in cells):
        say(console, "The search then adds rows for compiling, precision and the optimizer.")
    scaled = ", scaled down by `on_cpu`" if found.plan.scaled_down else ""
    device = found.environment.device.name
    say(console, f"{len(cells) - len(refused)} of {numbers.counted(len(cells), 'cell')} would run on {device}{scaled}.")
    return int(strict and bool(refused))


def fit_and_print(config: str, overrides: Sequence[str], out: Path | None) -> int:
    rank = launched_rank()
    if rank and not any(argument.startswith("devices=") for argument in overrides):
        overrides = [*overrides, f"devices={rank.per_node}"]
    experiment = Experiment(config, overrides)
    require_fit(experiment, rank)
    if rank and not out:
        raise InputError(f"under {rank.launcher}, give --out: a folder that all nodes share")
    folder = RunFolder(out) if out else RunFolder.unused(f"{experiment.name}-fit")
    console, errors = Output(), Output(stderr=True)
    try:
        with Progress(errors) as progress, terminating_as_interrupt():
            if rank and rank.index:
                if not is_told_to_train(folder.path, rank.index):
                    return 0  # the first rank says why. A launcher would kill it as soon as another one failed
                if failure := follow(experiment, folder, rank):
                    say(errors, f"rank {rank.index}: {failure.status}: {failure.reason}")
                return int(failure is not None)
            with RollCall(folder.path, rank.count if rank else 1) as others:
                results = fit_experiment(experiment, folder, progress, rank, others.start_training)
    except KeyboardInterrupt:
        command = _shown_invocation(experiment).command("fit", out=folder.path)
        return interrupted(errors, f"the same command under {rank.launcher}" if rank else command)
    files = [f"Checkpoints and logs: {folder.path / 'training'}", f"Report: {write_report(results, folder)}"]
    print_results(console, results, files)
    return int(not any(cell.status == "ok" for cell in results.cells))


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
        from attnbench.report.html.page import render

        return render(runs)
    if format == "json":
        dumps = [run.model_dump(mode="json") for run in runs]
        return json.dumps(dumps[0] if len(dumps) == 1 else {"runs": dumps}, indent=1) + "\n"
    return markdown(runs) if format == "md" else as_csv(runs)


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
    console = Output()
    grid = change_grid(found)
    for line in [grid.title, *aligned([grid.headings, *grid.rows])]:  # never wrapped, so that a log can be searched
        say(console, line)
    for line in context_lines(old, new, found):
        say(console, line, "yellow" if line.startswith("Warning") else "")
    regressions = sum(change.regression for change in found)
    summary = f"{numbers.counted(regressions, 'regression')} in {numbers.counted(len(found), 'cell')}."
    say(console, summary, "bold red" if regressions else "bold green")
    return int(regressions > 0)


def print_cache(clear: bool) -> None:
    entries = compile_cache.entries()
    for file in entries if clear else ():
        file.unlink(missing_ok=True)
    held = f"the compiled code of {numbers.counted(len(entries), 'cell')}, {numbers.size(sum(entries.values()))}"
    said = f"removed {held}" if clear else f"{held} of at most {numbers.size(compile_cache.MAX_BYTES)}"
    print(printable(f"{compile_cache.cache_folder()}: {said}."))


def print_backends(plugins: tuple[str, ...], check: bool) -> int:
    environment, reports = backend_reports("auto", plugins, check, Progress(Output(stderr=True)))
    rows = [["backend", "status", ""]]
    for name, report in reports.items():
        lines = [report.summary, report.features and f"supports: {', '.join(report.features)}", report.detail]
        first, *rest = (line for line in lines if isinstance(line, str) and line)
        rows += [[name, report.status, first], *(["", "", line] for line in rest)]
    console = Output()
    say(console, f"{environment.device.name} · torch {environment.versions['torch']}", "bold")
    for line in aligned(rows):
        say(console, line)
    return int(check and any(report.status in ("wrong", "crashed", "timeout") for report in reports.values()))
