"""Splits a run's cells for several GPUs, and puts the parts together again."""

import re
from itertools import cycle
from statistics import geometric_mean

from attnbench.config.expand import PlannedCell
from attnbench.errors import InputError
from attnbench.numbers import counted
from attnbench.results.compare import differences
from attnbench.results.ranking import partition, speeds, store_standings
from attnbench.results.record import Cell, Method, Results, Shard
from attnbench.results.summary import summarise


def parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f'--shard: write I/N with I from 1 to N, as in 2/4, not "{text}"')
    return Shard(index=int(match[1]), count=int(match[2]))


def cells_of_shard(cells: list[PlannedCell], shard: Shard) -> list[PlannedCell]:
    """An even part of the cells, and their baselines: a ratio only means something within one shard's rounds."""
    units = []
    for baseline, family in partition(cells, lambda cell: cell.baseline).items():
        units += [cell for cell in family if cell.id != baseline] or family
    if shard.count > len(units):
        raise InputError(f"--shard: this config has only {counted(len(units), 'cell')} to share out, besides baselines")
    own = units[len(units) * (shard.index - 1) // shard.count : len(units) * shard.index // shard.count]
    wanted = {cell.id for cell in own} | {cell.baseline for cell in own}
    return [cell for cell in cells if cell.id in wanted]


def merged(runs: list[Results]) -> list[Results]:
    """Join the shards of each run into one. Shards of different setups stay apart."""
    families: list[list[Results]] = []
    for run in runs:
        if home := next((parts for parts in families if all(_same_run(run, part) for part in parts)), None):
            home.append(run)
        else:
            families.append([run])
    return [_as_one(parts) if parts[0].shard else parts[0] for parts in families]


def _as_one(parts: list[Results]) -> Results:
    by_index = {part.shard.index: part.model_copy(deep=True) for part in parts if part.shard}
    indices = sorted(by_index)
    shards = [by_index[index] for index in indices]
    everyone = [cell for shard in shards for cell in shard.cells]
    if len({(cell.group, cell.unit) for cell in everyone}) > len({cell.group for cell in everyone}):
        for shard in shards:  # each chose its groups' units from its own cells, and they disagree
            summarise(shard, everyone)
    cells: dict[str, Cell] = {}
    for shard in shards:
        for cell in shard.cells:
            if cell.id not in cells or (cell.status == "ok" and cells[cell.id].status != "ok"):
                cells[cell.id] = cell
    whole = shards[0]
    _level(shards, cells, whole.method)
    assert whole.shard
    whole.cells = list(cells.values())
    store_standings(whole)
    whole.peaks = {key: peak for shard in shards for key, peak in shard.peaks.items()}
    whole.shard = Shard(index=indices[0], count=whole.shard.count, merged=indices)
    if whole.invocation and len(indices) > 1:
        whole.command = whole.invocation.command(whole.kind)
    return whole


def _level(shards: list[Results], kept: dict[str, Cell], method: Method) -> None:
    """Rescale speeds by each shard's own timing of the baseline, so that a faster card wins its cells nothing."""
    for baseline_id in {cell.baseline for cell in kept.values()}:
        timed = [(s, c) for s in shards for c in s.cells if c.id == baseline_id and c.status == "ok"]
        if len(timed) < 2:
            continue
        pace = speeds(kept[baseline_id], kept[baseline_id].unit)
        if method == "welch":  # which knows no rounds
            pace = [geometric_mean(pace)]
        for shard, baseline in timed:
            for cell in shard.cells:
                if cell.baseline == baseline_id and cell.id != baseline_id and cell.status == "ok":
                    # Round by round, so that the baseline's scatter counts too.
                    rounds = zip(speeds(cell, cell.unit), cycle(speeds(baseline, baseline.unit)), cycle(pace))
                    cell.levelled_speeds = [shown * own / theirs for own, theirs, shown in rounds]


def _same_run(a: Results, b: Results) -> bool:
    if not (a.shard and b.shard) or a.shard.count != b.shard.count or a.shard.index == b.shard.index:
        return False
    setup = differences(a.environment, b.environment).keys() - {"platform", "driver"}
    same_code = a.environment.sources == b.environment.sources
    return same_code and not setup and a.config == b.config
