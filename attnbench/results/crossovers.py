"""Over a sweep of lengths: where one row overtakes another."""

import math
from dataclasses import dataclass
from itertools import combinations, pairwise

from attnbench.config.schema import CellConfig
from attnbench.results.ranking import Judge, partition, standings_of
from attnbench.results.record import Cell, Results
from attnbench.results.statistics import TIE

Series = dict[int, Cell]  # one row of the sweep, by length


@dataclass(frozen=True)
class Crossover:
    winner: Cell  # at the longer length
    loser: Cell
    between: tuple[int, int]
    length: float | None  # where straight lines on logarithmic axes cross; None if they were level before


def length_of(config: CellConfig) -> int:
    """The tokens in a row, or 0 for a script."""
    if config.script:
        return 0
    return config.data.seq_len or math.prod(getattr(config.op or config.model, "grid", None) or ())


def _series(cells: list[Cell]) -> list[Series]:
    for sized in ({"seq_len", "batch_size"}, {"seq_len"}):  # the rows follow the length, unless they are swept too
        exclude = {"data": sized, "model": {"grid"}, "op": {"grid"}}
        rows = partition(cells, lambda cell, exclude=exclude: cell.config.model_dump_json(exclude=exclude)).values()  # type: ignore[misc]
        found = [{length_of(cell.config): cell for cell in row} for row in rows]
        if sum(map(len, found)) == len(cells):
            break
    return [series for series in found if len(series) > 1]


def crossovers(results: Results) -> list[Crossover]:
    """Against the baseline, and wherever the lead of a group changes hands."""
    measured = [cell for cell in results.cells if cell.metrics]
    series = _series(measured)
    row_of = {cell.id: number for number, row in enumerate(series) for cell in row.values()}
    pairs = {(row_of[c.id], row_of[c.baseline]) for c in measured if c.id in row_of and c.baseline in row_of}
    best = [standing.best for standing in standings_of(results).values()]
    leaders = {row_of[cell.id] for cell in best if cell.id in row_of}
    by_groups = partition([series[n][min(series[n])] for n in sorted(leaders)], lambda cell: cell.group)
    pairs |= {(row_of[a.id], row_of[b.id]) for rivals in by_groups.values() for a, b in combinations(rivals, 2)}
    pairs = {(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}
    count = sum(len(series[a].keys() & series[b].keys()) for a, b in pairs)
    judge = Judge(measured, results.measure.trials, results.method)
    return [x for a, b in sorted(pairs) for x in _crossings(series[a], series[b], judge, count)]


def _crossings(ours: Series, theirs: Series, judge: Judge, comparisons: int) -> list[Crossover]:
    lengths, decided = sorted(ours.keys() & theirs.keys()), []
    for length in lengths:
        estimate = judge(ours[length], theirs[length], comparisons)
        lead = math.log(estimate.ratio)
        if estimate.verdict in ("faster", "slower") or (estimate.verdict is None and abs(lead) > TIE):
            decided.append((length, lead))
    found = []
    if decided and (place := lengths.index(decided[0][0])):
        long, lead = decided[0]
        winner, loser = (ours, theirs) if lead > 0 else (theirs, ours)
        if loser[long].baseline != winner[long].id:  # falling behind the baseline is no reason to switch
            found.append(Crossover(winner[long], loser[long], (lengths[place - 1], long), None))
    for (short, before), (long, after) in pairwise(decided):
        if before * after < 0:
            winner, loser = (ours, theirs) if after > 0 else (theirs, ours)
            length = short * (long / short) ** (before / (before - after))
            found.append(Crossover(winner[long], loser[long], (short, long), length))
    return found
