"""Finds the same cell in several runs, which may come from other releases and other folders."""

import json
from collections.abc import Sequence

from attnbench.config.identity import absolute_paths, whole_settings
from attnbench.results.record import Cell, Results


def same_cells(runs: Sequence[Results]) -> list[dict[int, Cell]]:
    """Give one entry for each distinct cell, from the index of a run to that run's row."""
    entries: list[dict[int, Cell]] = []
    known: dict[str, dict[int, Cell]] = {}
    for index, run in enumerate(runs):
        for cell in run.cells:
            marks = _marks(cell)
            entry = next((known[mark] for mark in marks if mark in known and index not in known[mark]), {})
            if not entry:
                entries.append(entry)
            entry[index] = cell
            known |= {mark: entry for mark in marks if mark not in known}
    return entries


def _marks(cell: Cell) -> list[str]:
    """Two cells are the same if they share either mark.

    An id alone will not do: it leaves out the defaults of its release. But only the id knows the paths as they are
    from the config's folder, so it stands in for the paths of a project that has moved.
    """
    settings = whole_settings(cell.config)
    in_place = json.dumps(settings, sort_keys=True)
    for section, key, _ in absolute_paths(settings):
        settings[section][key] = None
    return [json.dumps([cell.id, settings], sort_keys=True), in_place]
