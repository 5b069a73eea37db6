"""Joins the tables of a sweep's groups into one, and leaves out the columns that say nothing."""

from dataclasses import dataclass

from attnbench.report.labels import shown_settings, varying_keys
from attnbench.report.table import Row, Table, tables
from attnbench.results.ranking import partition
from attnbench.results.record import Results

_FEW_ROWS = 3  # parts with no more than this share a table


@dataclass(frozen=True)
class Sheet:
    """A table as it is shown. Only the rows of one group are ranked together."""

    table: Table
    groups: list[tuple[str, Table]]  # each with what sets it apart from the others, if there are others


def sheets(results: Results) -> list[Sheet]:
    by_part = partition(tables(results), lambda table: (table.figure_headings[0], _part(table)))
    small = {key for key, own in by_part.items() if sum(len(table.rows) for table in own) <= _FEW_ROWS}
    joined = partition(by_part, lambda key: key[0] if key in small else key)
    return [_sheet([table for key in keys for table in by_part[key]]) for keys in joined.values()]


def _part(table: Table) -> str:
    return table.rows[0].cell.part or ""


def _sheet(members: list[Table]) -> Sheet:
    apart = _what_sets_apart(members)
    cells = [
        (row.cell, apart[table.group] | dict(zip(table.label_headings, row.labels, strict=True)), table, row)
        for table in members
        for row in table.rows
    ]
    figures = [dict(zip(table.figure_headings, row.figures, strict=False)) for *_, table, row in cells]
    label_headings = list(dict.fromkeys(name for _, labels, *_ in cells for name in labels))
    figure_headings = list(dict.fromkeys(name for table in members for name in table.figure_headings))
    ratios = [cell.vs_baseline for cell, *_ in cells if cell.vs_baseline]
    if all(x.verdict == "baseline" and not x.stand_in for x in ratios) and "vs baseline" in figure_headings:
        figure_headings.remove("vs baseline")
    facts = [fact for fact in members[0].facts if all(fact in table.facts for table in members)]
    parts = [part for part in members[0].parts if all(part in table.parts for table in members)]
    if len(modes := {labels.get("compile") for _, labels, *_ in cells}) == 1 and (mode := modes.pop()):
        label_headings.remove("compile")
        facts.insert(-1, mode)
    rows = [
        Row(cell, [labels.get(x, "") for x in label_headings], [own.get(x, "") for x in figure_headings] if own else [])
        for (cell, labels, *_), own in zip(cells, figures, strict=True)
    ]
    names = [_group_name(apart[table.group]) for table in members]
    whole = Table(members[0].group, parts, facts, members[0].keys, label_headings, figure_headings, rows)
    return Sheet(whole, list(zip(names, members, strict=True)))


def _group_name(labels: dict[str, str]) -> str:
    return ", ".join(value if key == "part" else f"{key}={value}" for key, value in labels.items() if value)


def _what_sets_apart(members: list[Table]) -> dict[str, dict[str, str]]:
    """For each group, its part and the swept settings that all its cells share."""
    parts, found = partition(members, _part), {}
    for part, own in parts.items():
        within = {key for table in own for key in table.keys}
        keys = [key for key in varying_keys(table.rows[0].cell.config for table in own) if key not in within]
        keys = [key for key in keys if key not in ("attention", "compile.mode")]
        for table in own:
            settings = shown_settings(table.rows[0].cell.config, keys)
            labels = {key.partition(".")[2] or key: value for key, value in settings.items()}
            found[table.group] = ({"part": part} if len(parts) > 1 else {}) | labels
            if len(members) > 1 and (unmeasured := next(filter(None, (row.cell.left_out for row in table.rows)), None)):
                found[table.group]["without"] = unmeasured
    return found
