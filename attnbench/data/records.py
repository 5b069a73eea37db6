"""Finds the text of a record: an item of a JSON file, or a row of a table."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from attnbench.data.chats import CHAT_KEYS, chat_text, is_chat
from attnbench.errors import InputError

MAX_RECORD = 64 << 20  # characters
IF_PROSE = ", and data.format=text reads whole files as they are"

Records = Iterator[tuple[str, Any]]  # each with its place in the file


def too_long(file: Path, place: str) -> InputError:
    return InputError(
        f"{file}, {place}: a record may have {MAX_RECORD >> 20} Mi characters, and this has more. "
        "Save the file as JSON lines, with one document a line"
    )


def texts_of(records: Records, file: Path, field: str) -> Iterator[str]:
    for place, record in records:
        text = _text_of(record, field, f"{file}, {place}")
        if len(text) > MAX_RECORD:
            raise too_long(file, place)
        yield text


def _text_of(record: Any, field: str, where: str) -> str:
    if isinstance(record, str):
        return record
    if is_chat(record):
        return chat_text(record, {}, where)
    if not isinstance(record, dict):
        raise InputError(f"{where}: the record is {_shown(record)}, which is no text and no object. Mend or remove it")
    keys = [key for key in (field, *CHAT_KEYS) if key in record]
    if not keys:
        hint = f"It has: {', '.join(record)}. `data.text_field` names the key{IF_PROSE}"
        raise InputError(f'{where}: no text under "{field}". {hint}')
    # A table of both texts and chats has both columns, and one is blank in each row.
    key = next((key for key in keys if record[key] not in (None, "", [])), None)
    if key is None:
        return ""
    value = record[key]
    if isinstance(value, str):
        return value
    if is_chat(value):
        return chat_text(value, record, where)
    raise InputError(
        f'{where}: "{key}" is {_shown(value)}, which is no text and no chat. '
        'Make it one string, or a list of messages with "role" and "content"'
    )


def _shown(value: Any) -> str:
    return json.dumps(value, default=str)[:60]
