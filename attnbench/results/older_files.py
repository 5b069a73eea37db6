"""Converts what earlier releases stored, as it loads. No other module knows an earlier shape.

| file | version | how it differs from the next |
|---|---|---|
| results.json | 1 | No `invocation`: the arguments are only in the text `command`. Verdicts are by `method: welch` |
| results.json | 2 | A cell's config has `tiles`, now among its `options`. Secrets are stored, and hashed into ids |
| results.json | 2 | A cell has no `unit`, and its kernels' families are only in the label `kernel_family` |
| results.json | 3 | Today's. Early ones have only a note where `as_is` leaves a soft cap out |
| checkpoint | 1 | Today's. Early ones have `tiles` in their config, and no `other_random` |

A field that was only added has a default in `record.py`. A file keeps its `schema_version`, its `command` and the
`config` as it was written, since they say what made it.
"""

import hashlib
import json
import os
import re
import shlex
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from attnbench.config.identity import absolute_paths, cell_id, digest, group_id, settings_in_id
from attnbench.config.schema import CellConfig
from attnbench.config.secrets import hidden
from attnbench.results.ranking import choose_units
from attnbench.results.record import Invocation, Results, compute_different_functions

_NOTE_ON_THE_SOFT_CAP = (
    "as_is is transformers' default, SDPA, which leaves this model's soft cap out. The other rows have it."
)


def results_from(raw: dict[str, Any]) -> Results:
    """Read the JSON of any schema. Raises pydantic's ValidationError if it is damaged."""
    if raw["schema_version"] >= 3:
        return _with_the_soft_cap_marked(Results.model_validate(raw))
    with suppress(AttributeError, KeyError, TypeError):  # the validation below says where the file is damaged
        for cell in raw["cells"]:
            _move_tiles(cell["config"])
    results = Results.model_validate(raw)
    if results.schema_version == 1:
        results.invocation = _invocation_in(results.command)
    choose_units(results.cells)
    for cell in results.cells:
        if cell.profile and cell.kernel_family:
            cell.profile.kernel_families = cell.kernel_family.split(" + ")
    return _with_renewed_ids(_with_the_soft_cap_marked(results))


def checkpoint_from(contents: dict[str, Any]) -> dict[str, Any]:
    _move_tiles(contents.get("config", {}))
    return {"other_random": []} | contents


def _with_the_soft_cap_marked(results: Results) -> Results:
    cells = {cell.id: cell for cell in results.cells}
    for cell in results.cells:
        if cell.check and _NOTE_ON_THE_SOFT_CAP in cell.notes:
            cell.notes.remove(_NOTE_ON_THE_SOFT_CAP)
            cell.check.different_function = "transformers' SDPA leaves this model's soft cap out"
    for cell in results.cells:
        if (versus := cell.vs_baseline) and versus.cell in cells:
            versus.different_function |= compute_different_functions(cell, cells[versus.cell])
    return results


def _move_tiles(config: dict[str, Any]) -> None:
    if tiles := {f"{key}_tile": shape for key, shape in config.get("tiles", {}).items() if shape}:
        config["options"] = tiles | config.get("options", {})
    config.pop("tiles", None)


def _invocation_in(command: str) -> Invocation | None:
    if not command.startswith(("attnbench run ", "attnbench fit ")):
        return None
    with suppress(ValueError):
        config, *overrides = shlex.split(command.partition(" --shard ")[0])[2:]
        return Invocation(config=config, overrides=overrides)
    return None


def _with_renewed_ids(results: Results) -> Results:
    """Replace the ids that are hashes of secrets by those that a new run of the same cells gets."""
    cells, groups = {}, {}
    for cell in results.cells:
        if renewed := _ids_without_secrets(cell.config, cell.id):
            cells[cell.id], groups[cell.group] = renewed
    if not cells:
        return results
    # A baseline may have no row. Its settings are then not known, but for the secret in them.
    new = {cell.baseline: _derived(groups[cell.group], 0) for cell in results.cells if cell.id in cells}
    new |= {cell.id: cell.id for cell in results.cells} | _kept_apart(cells) | _kept_apart(groups)
    return Results.model_validate(json.loads(re.sub("|".join(new), lambda old: new[old[0]], results.model_dump_json())))


def _ids_without_secrets(config: CellConfig, stored_id: str) -> tuple[str, str] | None:
    """Give new ids for a stored cell and its group, or None if the cell holds no secret."""
    settings = settings_in_id(config, root := Path(os.sep))
    if hidden(settings, [config]) == settings:
        return None
    # The results do not name the config's folder, from which paths count. It is the one that gives the stored id.
    # Only its place relative to those paths matters, so any name will do for a folder beside them.
    paths = [Path(value) for _, _, value in absolute_paths(config.model_dump(mode="json"))]
    folders = (above.joinpath(*"?" * depth) for depth in range(16) for path in paths for above in (path, *path.parents))
    folder = next((each for each in folders if digest(settings_in_id(config, each)) == stored_id), root)
    return cell_id(config, folder), group_id(config, folder)


def _kept_apart(renewed: dict[str, str]) -> dict[str, str]:
    """Number the ids of those that differed only in a secret, so that each keeps its row."""
    seen: Counter[str] = Counter()
    apart = {}
    for old, new in renewed.items():
        apart[old] = _derived(new, seen[new]) if seen[new] else new
        seen[new] += 1
    return apart


def _derived(own: str, number: int) -> str:
    return hashlib.sha256(f"{own} {number}".encode()).hexdigest()[: len(own)]
