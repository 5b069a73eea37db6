"""Reads and writes results.json. Opening one runs no code, and no secret passes in either direction."""

import json
from pathlib import Path

from pydantic import ValidationError

from attnbench.atomic import replacing
from attnbench.config.secrets import hidden
from attnbench.errors import InputError
from attnbench.redaction import secrets_in_tree
from attnbench.results.older_files import results_from
from attnbench.results.record import SCHEMA_VERSION, Results

FILE_NAME = "results.json"


def load(path: str | Path) -> Results:
    """Read the results in a run's folder, or in the file itself."""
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
        results = results_from(raw)
    except ValidationError as failure:
        first = failure.errors()[0]
        raise InputError(f"{file} is damaged at {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    return without_secrets(results)


def save(results: Results, folder: Path) -> None:
    write_whole(folder / FILE_NAME, without_secrets(results).model_dump_json(indent=1))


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


def write_whole(file: Path, text: str) -> None:
    try:
        with replacing(file) as stream:
            stream.write(text.encode())
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}. What was saved before is intact") from error
