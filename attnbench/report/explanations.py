"""Why the ranking is what it is: profiles, the compile matrix, findings and crossovers."""

from typing import get_args

from attnbench import numbers
from attnbench.report.labels import CellNames, cell_label, setting, show, varying_keys
from attnbench.report.step_parts import parts_grid
from attnbench.report.table import Grid, Table
from attnbench.results.crossovers import crossovers
from attnbench.results.findings import FAULTS, KINDS_BY_WEIGHT
from attnbench.results.ranking import partition, standings_of
from attnbench.results.record import Cell, Finding, Phase, Results, compute_different_functions

FEW_CROSSOVERS = 6  # more would bury the answer
_OF_COMPILING = ("graph_break", "recompile")
_AGAINST_ANOTHER_ROW = ("gap", "same_kernel")  # a script's answer says what each change adds
_OF_THE_TIMING = ("busy_host", "noisy")  # every row keeps these, since it may have lost only for that
_LENGTH_KEYS = ("data.seq_len", "data.batch_size", "model.grid", "op.grid")


def _phases_grid(table: Table, title: str) -> Grid | None:
    """Split each row's step into its phases. Operator rows are left out, since their ranking already does that."""
    rows = []
    for row in table.rows:
        cell = row.cell
        if not (cell.metrics and cell.profile) or cell.config.op:
            continue
        times = [cell.profile.phases_ms.get(phase) for phase in get_args(Phase)]
        times[0] = 1000 * sum(t.data_seconds for t in cell.trials) / sum(len(t.step_ms) for t in cell.trials)
        times += [cell.profile.attention_forward_ms, cell.profile.attention_backward_ms]
        share = cell.profile.attention_share
        figures = ["" if not ms else numbers.significant(ms) for ms in times]
        versus = cell.vs_baseline
        ratios = (versus.attention_ratio, versus.ratio) if versus and versus.cell != cell.id else (None, None)
        gains = [f"{ratio:.2f}×" if ratio else "" for ratio in ratios]
        if versus and versus.different_function:  # once, after the two ratios
            gains[-1] += ", different function"
        rows.append([*row.labels, *figures, "" if share is None else f"{share:.0%}", *gains])
    headings = ["loader", *get_args(Phase)[1:], "attn fwd", "attn bwd", "share", "attn gain", "model gain"]
    return Grid(title, table.label_headings + headings, rows).without_blank_columns() if rows else None


def kinds_grid(table: Table) -> Grid | None:
    """Split attention's time by kind of call, if there are several, since each may have its own winner."""
    rows = [(row, row.cell.profile.attention_by_kind_ms) for row in table.rows if row.figures and row.cell.profile]
    if not any(len(times) > 1 for _, times in rows):
        return None
    kinds = list(dict.fromkeys(kind for _, times in rows for kind in times))
    figures = [[*row.labels, *(numbers.significant(x[k]) if k in x else "" for k in kinds)] for row, x in rows if x]
    return Grid("Attention's milliseconds in a step, by kind of call", [*table.label_headings, *kinds], figures)


def profile_grids(table: Table, *, with_title: bool = True) -> list[Grid]:
    title = "Milliseconds of a step" + (f": {table.title}" if with_title else "")
    return [grid for grid in (parts_grid(table), _phases_grid(table, title), kinds_grid(table)) if grid]


def compile_matrix(results: Results) -> Grid | None:
    compiled = [cell for cell in results.cells if cell.config.compile.enabled]
    if not compiled or results.kind == "fit":
        return None
    varying = varying_keys(cell.config for cell in compiled)
    options = [key for key in varying if key.startswith("compile.") and key != "compile.mode"]
    others = [key for key in varying if not key.startswith("compile.") and key != "attention"]

    def mode(cell: Cell) -> str:
        extra = [f"{key.removeprefix('compile.')}={show(setting(cell.config, key))}" for key in options]
        whole = ["fullgraph"] if cell.config.compile.fullgraph and "compile.fullgraph" not in options else []
        return ", ".join([cell.config.compile.mode, *whole, *extra])

    def backend(cell: Cell) -> str:
        if cell.config.script:
            uncompiled = cell.config.model_validate(cell.config.model_dump(mode="json", exclude={"compile"}))
            return cell_label(uncompiled, others)
        return ", ".join([cell.config.attention_name, *(f"{key}={show(setting(cell.config, key))}" for key in others)])

    modes, rows = list(partition(compiled, mode)), []
    for name, cells in partition(compiled, backend).items():
        outcomes = {mode(cell): _compile_outcome(cell) for cell in cells}
        rows.append([name, *(outcomes.get(column, "") for column in modes)])
    return Grid("torch.compile", ["attention", *modes], rows)


def _compile_outcome(cell: Cell) -> str:
    if cell.status != "ok" or not (record := cell.compile):
        return cell.status
    parts = [numbers.counted(record.graph_breaks, "break") if record.graph_breaks else "one graph"]
    if record.recompiles:
        parts.append(numbers.counted(record.recompiles, "recompile"))
    parts = ["back to eager"] if record.back_to_eager else parts
    parts += [] if record.cuda_graphs is None else ["CUDA graphs" if record.cuda_graphs else "no CUDA graphs"]
    cold = f"{record.seconds:.0f} s cold" + (" (cached)" if record.cached else "")
    steps = [f"pays off after {numbers.roughly(record.break_even_steps)} steps"] if record.break_even_steps else []
    return ", ".join([*parts, cold, f"{record.warm_seconds or 0:.1f} s warm", *(steps if cell.config.script else [])])


def findings(results: Results) -> list[tuple[str, Finding]]:
    """Give each with its cell's name: faults first, then those whose cost is known, by it, and then by kind.

    Within a kind the fastest cell comes first, or the slowest for what may explain a loss.
    """
    name = CellNames(results.cells)
    ranked = sorted(results.cells, key=lambda cell: -cell.vs_baseline.ratio if cell.vs_baseline else 0)
    slowest_first = ("slow_path", *_OF_THE_TIMING)
    found = [(cell, x) for cell in ranked for x in cell.findings if x.kind not in slowest_first]
    found += [(cell, x) for cell in ranked[::-1] for x in cell.findings if x.kind in slowest_first]
    found = _of_the_rows_to_choose(found, results)
    costs = {kind: max(x.cost or 0 for _, x in own) for kind, own in partition(found, lambda x: x[1].kind).items()}
    found.sort(key=lambda x: (x[1].kind not in FAULTS, -costs[x[1].kind], KINDS_BY_WEIGHT.index(x[1].kind)))
    return [(name(cell), finding) for cell, finding in found]


def _of_the_rows_to_choose(found: list[tuple[Cell, Finding]], results: Results) -> list[tuple[Cell, Finding]]:
    """A script's rows mostly share their findings, so each kind is given once, for a row that someone would take.

    How each row compiles is what its user has asked, so that stays.
    """
    chosen = {x.id for each in standings_of(results).values() for x in (each.recommended, each.in_lower_precision) if x}
    by_sharing = partition(found, lambda x: bool(x[0].habits) and x[1].kind not in _OF_THE_TIMING)
    kept: dict[object, tuple[Cell, Finding]] = {}
    for cell, finding in sorted(by_sharing.get(True, []), key=lambda x: x[0].id not in chosen):
        if finding.kind in _OF_COMPILING:
            kept.setdefault((cell.group, finding.message), (cell, finding))
        elif finding.kind in _AGAINST_ANOTHER_ROW:
            continue
        elif cell.id in chosen or finding.kind in FAULTS or _holds_for_the_script(cell, finding, chosen):
            kept.setdefault((cell.group, finding.kind), (cell, finding))
    return [*by_sharing.get(False, []), *kept.values()]


def _holds_for_the_script(cell: Cell, finding: Finding, chosen: set[str]) -> bool:
    """Where nothing gains, a backend's slow path says why. A wait for the host is what a row may have mended."""
    is_the_reason = finding.kind == "slow_path" and cell.baseline in chosen
    return is_the_reason or (cell.id == cell.baseline and bool(finding.cost) and finding.kind != "launch_bound")


def chief_findings(results: Results, count: int = 5) -> list[str]:
    by_kind = partition(findings(results), lambda each: each[1].kind)
    lines = []
    for (label, first), *rest in list(by_kind.values())[:count]:
        more = f" (The report has {len(rest)} more of this kind.)" if rest else ""
        lines.append(f"{label}: {first.message}.{more}")
    return lines


def crossover_sentences(results: Results) -> list[str]:
    sentences = []
    name = CellNames(results.cells, without=_LENGTH_KEYS)
    for each in crossovers(results):
        winner, loser = name(each.winner), name(each.loser)
        other = ", a different function" if compute_different_functions(each.winner, each.loser) else ""
        rough = " in one trial" if results.measure.trials == 1 else ""
        short, long = each.between
        if each.length is None:
            how = f"is ahead of [{loser}{other}]{rough} at {long:,} tokens, and not shown to differ up to {short:,}"
        else:
            about = numbers.roughly(each.length)
            how = f"overtakes [{loser}{other}]{rough} between {short:,} and {long:,} tokens, at about {about}"
        sentences.append(f"[{winner}] {how}.")
    return sentences
