"""Takes the secrets out of results: out of all that are saved or shown, and out of those that were stored with them."""

import hashlib
from collections import Counter

from attnbench.config.identity import ids_without_secrets
from attnbench.config.secrets import hidden
from attnbench.redaction import secrets_in_tree
from attnbench.results.record import Results


def without_secrets(results: Results) -> Results:
    """Give a copy with placeholders, or the results themselves if they hold no secret."""
    whole = results.model_dump(mode="json")
    given = secrets_in_tree([whole["config"], whole["invocation"]])
    redacted = hidden(whole, (cell.config for cell in results.cells), given)
    if redacted == whole:
        return results
    copy = Results.model_validate(redacted)
    if results.invocation and copy.invocation and results.command == results.invocation.command(copy.kind, copy.shard):
        copy.command = copy.invocation.command(copy.kind, copy.shard)  # a shell needs the placeholders quoted
    return copy


def renew_ids(results: Results) -> None:
    """Replace the ids that are hashes of secrets by those that a new run of the same cells gets."""
    cells, groups = {}, {}
    for cell in results.cells:
        if renewed := ids_without_secrets(cell.config, cell.id):
            cells[cell.id], groups[cell.group] = renewed
    if not cells:
        return
    cells, groups = _kept_apart(cells), _kept_apart(groups)
    present = {cell.id for cell in results.cells}
    for cell in results.cells:
        if cell.id in cells and cell.baseline not in present:
            # Its baseline has no row, so that cell's settings are not known, but for the secret in them.
            cells.setdefault(cell.baseline, _derived(groups[cell.group], 0))
    for cell in results.cells:
        cell.id, cell.baseline = cells.get(cell.id, cell.id), cells.get(cell.baseline, cell.baseline)
        cell.group = groups.get(cell.group, cell.group)
        if cell.vs_baseline:
            cell.vs_baseline.cell = cells.get(cell.vs_baseline.cell, cell.vs_baseline.cell)
    for standing in (results.standings or {}).values():
        standing.best, standing.recommended = (cells.get(own, own) for own in (standing.best, standing.recommended))
        standing.others = {cells.get(own, own): verdict for own, verdict in standing.others.items()}
    if results.standings:
        results.standings = {groups.get(group, group): standing for group, standing in results.standings.items()}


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
