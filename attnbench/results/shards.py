"""Splits a run's cells for several GPUs, and puts the parts together again."""

import json
import re

from attnbench.config.expand import PlannedCell
from attnbench.errors import InputError
from attnbench.numbers import counted
from attnbench.results.compare import differences
from attnbench.results.ranking import partition
from attnbench.results.record import Results, Shard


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
    """With the shards of each run made one. Shards of different setups stay apart."""
    whole: list[Results] = []
    seen: dict[int, set[int]] = {}
    for run in runs:
        home = next((n for n, other in enumerate(whole) if n in seen and _same_run(other, run, seen[n])), None)
        if run.shard is None or home is None:
            if run.shard:
                seen[len(whole)] = {run.shard.index}
            whole.append(run.model_copy(deep=bool(run.shard)))
            continue
        seen[home].add(run.shard.index)
        cells = {cell.id: cell for cell in whole[home].cells}
        cells |= {c.id: c for c in run.cells if c.id not in cells or (cells[c.id].status != "ok" == c.status)}
        whole[home].cells = list(cells.values())
        whole[home].peaks |= run.peaks
    for number, indices in seen.items():
        run = whole[number]
        assert run.shard
        run.shard = Shard(index=min(indices), count=run.shard.count, merged=sorted(indices))
        run.command = re.sub(r" --shard \d+/\d+", "", run.command) if len(indices) > 1 else run.command
    return whole


def _same_run(a: Results, b: Results, indices: set[int]) -> bool:
    if not (a.shard and b.shard) or a.shard.count != b.shard.count or b.shard.index in indices:
        return False
    setup = differences(a.environment, b.environment).keys() - {"platform", "driver"}
    same_code = a.environment.sources == b.environment.sources
    return same_code and not setup and json.dumps(a.config, sort_keys=True) == json.dumps(b.config, sort_keys=True)
