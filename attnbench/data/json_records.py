"""Streams the records of JSON lines, of an array, or of one object that holds a whole table."""

import json
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from attnbench.data.chats import CHAT_KEYS
from attnbench.data.records import MAX_RECORD, Records, too_long
from attnbench.errors import InputError

_WRAPPERS = ("data", "rows", "records", "items", "documents", "examples", "results", "train")


class _RepeatedKeyError(Exception):
    pass


def json_records(text: IO[str], file: Path, field: str) -> Records:
    values = _values(text, file, field)
    first = list(islice(values, 2))
    # Only a file's one value can be a table. Among several, a list within a record is a part of that record.
    if len(first) == 1 and (rows := _rows_within(first[0][1], field)):
        yield from ((f"record {number}", row) for number, row in enumerate(rows, 1))
    else:
        yield from chain(first, values)


def _rows_within(value: Any, field: str) -> list[Any]:
    """The rows of {"data": [...]}, or of {"text": {"0": ...}}, which pandas writes by default."""
    if not isinstance(value, dict):
        return []
    key = next((key for key in (field, *CHAT_KEYS) if key in value), None)
    if key:
        is_a_column = isinstance(value[key], dict) and all(map(str.isdigit, value[key]))
        return [{key: cell} for cell in value[key].values()] if is_a_column else []
    lists = [rows for name, rows in value.items() if name in _WRAPPERS and isinstance(rows, list)]
    return lists[0] if len(lists) == 1 else []


def _object(field: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Of a key that is given twice, json would keep only the last value."""
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        for key in (field, *CHAT_KEYS, "content"):
            if keys.count(key) > 1:
                raise _RepeatedKeyError(key)
    return found


def _values(text: IO[str], file: Path, field: str) -> Records:
    """Values one after another, as in JSON lines, or the items of one array."""
    decoder, buffer, at, line = json.JSONDecoder(object_pairs_hook=partial(_object, field)), "", 0, 1
    is_an_array: bool | None = None
    in_the_array = False
    while True:
        # Files that were joined keep their byte order marks.
        while at < len(buffer) and (buffer[at].isspace() or buffer[at] in ("\ufeff,]" if in_the_array else "\ufeff")):
            in_the_array = in_the_array and buffer[at] != "]"
            line, at = line + (buffer[at] == "\n"), at + 1
        if is_an_array is None and at < len(buffer):
            is_an_array = in_the_array = buffer[at] == "["
            at += is_an_array
            continue
        if is_an_array and not in_the_array and at < len(buffer):
            raise InputError(
                f"{file}, line {line}: more follows the array's end. "
                'Keep one array in a file, or write an object on each line, with a chat under "messages"'
            )
        try:
            record, end = decoder.raw_decode(buffer, at)
        except _RepeatedKeyError as error:
            raise InputError(f'{file}, line {line}: an object has the key "{error}" twice. Rename one') from None
        except json.JSONDecodeError as error:
            # It may only be cut off by the buffer's end, which an error that a whole line follows is not.
            if len(buffer) - at > MAX_RECORD:
                raise too_long(file, f"line {line}") from None
            more = "" if buffer.find("\n", error.pos) >= 0 else text.read(max(1 << 16, len(buffer) - at))
            if not more and at == len(buffer) and not in_the_array:
                return
            if not more:
                raise InputError(
                    f"{file}, line {line}: not valid JSON: {error.msg}. Mend or remove that record"
                ) from error
            buffer, at = buffer[at:] + more, 0
        else:
            yield f"line {line}", record
            line, at = line + buffer.count("\n", at, end), end
