"""A run's cells, from the one sweep of a config or from those of its `parts`."""

from dataclasses import replace
from typing import Any

from attnbench.config.document import Node
from attnbench.config.entries import Entries, Key, dotted
from attnbench.config.expand import MAX_CELLS, Expansion, PlannedCell
from attnbench.config.identity import idle_keys
from attnbench.config.layers import Layer
from attnbench.config.schema import CellConfig
from attnbench.models.fields import did_you_mean

_PART = ("part",)


def chosen_parts(layers: dict[str | None, Layer]) -> dict[str | None, Layer]:
    """Those that the key `part` names, or all."""
    first = next(iter(layers.values()))
    named = first.axes.get(_PART) or (first.settings[_PART].items() if _PART in first.settings else [])
    for node in named:
        if None in layers:
            raise node.place.error("part: this config has no `parts`")
        if str(node.value) not in layers:
            raise node.place.error(
                f'part: there is no "{node.value}". {did_you_mean(str(node.value), map(str, layers))}'
            )
    wanted = [str(node.value) for node in named]
    return {name: _without_part(layer) for name, layer in layers.items() if name in wanted or not wanted}


def _without_part(layer: Layer) -> Layer:
    settings = {key: node for key, node in layer.settings.items() if key != _PART}
    return replace(layer, settings=settings, axes={key: nodes for key, nodes in layer.axes.items() if key != _PART})


def cells_of_parts(expansions: dict[str | None, Expansion]) -> list[PlannedCell]:
    """A cell that two parts share belongs to the first."""
    count = 0
    for expansion in expansions.values():
        if (count := count + len(expansion.points)) > MAX_CELLS:
            raise expansion.place.error(f"the parts have more than {MAX_CELLS:,} cells, the limit for a run")
    _refuse_idle_keys([each for expansion in expansions.values() for each in expansion.settings()])
    cells: dict[str, PlannedCell] = {}
    for name, expansion in expansions.items():
        for cell in expansion.cells():
            cells.setdefault(cell.id, replace(cell, part=name))
    return list(cells.values())


def _refuse_idle_keys(settings: list[tuple[Entries, CellConfig]]) -> None:
    used: set[Key] = set()
    unused: dict[Key, tuple[Node, str]] = {}
    for entries, config in settings:
        idle, changed = idle_keys(config), config.model_dump(exclude_defaults=True)
        for key, node in entries.items():
            if key[:2] not in idle:
                used.add(key)
            elif key[1] in changed.get(key[0], {}):
                unused[key] = (node, idle[key[:2]])
    for key, (node, why) in unused.items():
        if key not in used:
            raise node.place.error(f"{dotted(key)} would have no effect: {why}. Remove it, or set it to its default")


def described(expansions: dict[str | None, Expansion]) -> dict[str, Any]:
    if None in expansions:
        return expansions[None].described()
    return {"parts": {name: expansion.described() for name, expansion in expansions.items()}}
