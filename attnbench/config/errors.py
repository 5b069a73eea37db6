"""Turns entries into typed settings, and pydantic's complaints into errors that name a line."""

from typing import Any, TypeVar, get_args

from pydantic import BaseModel, Tag, ValidationError

from attnbench.attention.pattern import PatternError
from attnbench.config.document import Place
from attnbench.config.entries import Entries, dotted, nest
from attnbench.config.schema import LAYOUT_KEYS, CellConfig, RunSettings
from attnbench.models.settings import MODELS
from attnbench.settings import Key, SettingError, did_you_mean, within

Record = TypeVar("Record", bound=BaseModel)

TOP_LEVEL = [
    *(field.alias or name for record in (CellConfig, RunSettings) for name, field in record.model_fields.items()),
    *LAYOUT_KEYS,
]


def validate(record: type[Record], entries: Entries, fallback: Place) -> Record:
    try:
        return record.model_validate(nest(entries))
    except ValidationError as failure:
        # A misspelt key explains the missing one, so it goes first.
        error: Any = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        key = tuple(part for part in error["loc"] if isinstance(part, str) and not part.startswith("<"))
        if isinstance(cause := error.get("ctx", {}).get("error"), SettingError):
            key = (*key, *cause.key.split("."))
        elif isinstance(cause, PatternError):
            key = (*key, "kernel_size" if cause.field == "kernel" else cause.field)
        if error["type"] == "union_tag_invalid":
            key = (*key, "name")
        raise place_of(key, entries, fallback).error(_describe(record, key, error)) from None


def place_of(key: Key, entries: Entries, fallback: Place) -> Place:
    """Find where `key` was set. If it was not, take the last key that was set in the nearest section around it."""
    for length in range(len(key), 0, -1):
        if related := [node for other, node in entries.items() if within(other, key[:length])]:
            return related[-1].place
    return fallback


def _describe(record: type[BaseModel], key: Key, error: Any) -> str:
    kind, value = error["type"], error["input"]
    if kind == "extra_forbidden":
        return f'unknown key "{dotted(key)}". {_suggestion(record, key, error["loc"])}'
    if kind == "missing":
        return f'"{dotted(key)}" is missing'
    if kind == "union_tag_invalid":
        name = value.get("name") if isinstance(value, dict) else value
        cause = f'unknown model "{name}"' if name else "missing"
        return f"{dotted(key)}: {cause}. {did_you_mean(str(name), [*MODELS, 'hf', 'FILE.py:FUNCTION'])}"
    if kind == "value_error":
        return f"{dotted(key)}: {error['ctx']['error']}"
    if kind == "literal_error":
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        problem = f'unknown value "{value}". {did_you_mean(str(value), choices)}'
    elif kind == "model_type":
        problem = f"expected keys and values, not {value!r}"
    else:
        problem = f"{error['msg'].removeprefix('Input ')}; got {value!r}"
    hint = ". To try several values, list them under `sweep`" if isinstance(value, list) or "['" in str(value) else ""
    return f"{dotted(key)}: {problem.removesuffix('.') if hint else problem}{hint}"


def _suggestion(record: type[BaseModel], key: Key, location: tuple[str, ...]) -> str:
    if len(key) > 1:
        return did_you_mean(key[-1], _record_at(record, location[:-1]).model_fields)
    for section in ("data", "train", "compile", "measure"):
        owner = RunSettings if section == "measure" else CellConfig
        if key[0] in _record_at(owner, (section,)).model_fields:
            return f'Did you mean "{section}.{key[0]}"?'
    return did_you_mean(key[0], TOP_LEVEL)


def _record_at(record: type[BaseModel], location: tuple[str, ...]) -> type[BaseModel]:
    annotation: Any = record
    for part in location:
        annotation = _tagged(annotation, part) if part.startswith("<") else annotation.model_fields[part].annotation
    found: type[BaseModel] = (get_args(annotation) or [annotation])[0]  # a section can be optional
    return found


def _tagged(annotation: Any, tag: str) -> Any:
    arguments = get_args(annotation)
    if Tag(tag) in arguments:
        return arguments[0]
    return next((found for argument in arguments if (found := _tagged(argument, tag))), None)
