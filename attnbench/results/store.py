"""Reads and writes results.json. Opening one runs no code, and no secret passes in either direction."""

import json
import shlex
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from attnbench.atomic import replacing
from attnbench.errors import InputError
from attnbench.results.ranking import choose_units
from attnbench.results.record import SCHEMA_VERSION, Invocation, Results
from attnbench.results.secrets import renew_ids, without_secrets

FILE_NAME = "results.json"


def load(path: str | Path) -> Results:
    """The results in a run's folder, or in the file itself."""
    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    try:
        raw = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {error}. Name a run's folder, or its {FILE_NAME}") from error
    version = raw.get("schema_version") if isinstance(raw, dict) else None
    if type(version) is not int:
        raise InputError(f"{file} is no attnbench results file: it has no schema_version")
    if version > SCHEMA_VERSION:
        raise InputError(f"{file} has schema {version}, and this attnbench reads up to {SCHEMA_VERSION}. Upgrade it")
    try:
        results = Results.model_validate(raw)
    except ValidationError as failure:
        first = failure.errors()[0]
        raise InputError(f"{file} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if version == 1:
        results.invocation = _invocation_in(results.command)
    if any("unit" not in cell.model_fields_set for cell in results.cells):
        choose_units(results.cells)
    for cell in results.cells:
        if cell.profile and cell.kernel_family and not cell.profile.kernel_families:
            cell.profile.kernel_families = cell.kernel_family.split(" + ")  # older files have only the label
    renew_ids(results)
    return without_secrets(results)


def _invocation_in(command: str) -> Invocation | None:
    """Schema 1 kept a run's arguments only as this text."""
    if not command.startswith(("attnbench run ", "attnbench fit ")):
        return None
    with suppress(ValueError):
        config, *overrides = shlex.split(command.partition(" --shard ")[0])[2:]
        return Invocation(config=config, overrides=overrides)
    return None


def save(results: Results, folder: Path) -> None:
    write_whole(folder / FILE_NAME, without_secrets(results).model_dump_json(indent=1))


def write_whole(file: Path, text: str) -> None:
    try:
        with replacing(file) as stream:
            stream.write(text.encode())
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}. What was saved before is intact") from error
