"""Streams the documents of text files, JSON and tables."""

import csv
import json
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from attnbench.config.data import Format
from attnbench.data.files import is_compressed, opened
from attnbench.errors import InputError
from attnbench.text import as_text

MAX_RECORD = 64 << 20  # characters
_ROWS_ABOVE_A_HEADER = 20
_ROWS_IN_A_BATCH = 256
_DELIMITERS = ",;\t|"
_CHATS = ("messages", "conversations", "conversation")
_IF_PROSE = ", and data.format=text reads whole files as they are"
_IF_BINARY = "Save it as UTF-8, or name what it holds with data.format"

Records = Iterator[tuple[str, Any]]  # each with its place in the file


def documents_in(file: Path, form: Format | None, field: str, limit: int | None) -> Iterator[str]:
    """A plain file is one document, of which `limit` characters are read. Each record of any other is one."""
    if form in ("parquet", "arrow"):
        yield from _texts(_table_records(file, form, field), file, field)
        return
    with opened(file) as stream, as_text(stream, str(file), _IF_BINARY) as text:
        if form == "json":
            yield from _texts(_json_records(text, file), file, field)
        elif form in ("csv", "tsv", "raw_tsv"):
            yield from _texts(_csv_records(text, file, form, field), file, field)
        else:
            yield _prose(text.read(limit or -1), file, field, said=form == "text")


def _prose(text: str, file: Path, field: str, *, said: bool) -> str:
    if "\0" in text:
        raise InputError(f"{file} holds NUL bytes, so it is no text. Name what it holds with data.format")
    lines = [line for line in text[: 1 << 20].split("\n", _ROWS_ABOVE_A_HEADER + 2)[:-1] if line.strip()]
    if not said and (form := _looks_like(lines or [text[: 1 << 20]], field)):
        raise InputError(f"{file} looks like {form.upper()}. Set this to {form}, or to text", key="data.format")
    return text


def _looks_like(lines: list[str], field: str) -> Format | None:
    start = "".join("".join(lines[:3]).split())
    if start.startswith(('{"', '[{"')) and '":' in start:
        return "json"
    for place, line in enumerate(lines[:-1]):
        for delimiter in _DELIMITERS:
            names = [name.strip(' "').lower() for name in line.split(delimiter)]
            is_a_header = (
                len(names) > 1 and field.lower() in names and all(name.isidentifier() for name in names if name)
            )
            if is_a_header and lines[place + 1].count(delimiter) >= len(names) - 1 and not line.endswith(delimiter):
                return "tsv" if delimiter == "\t" else "csv"
    return None


def _too_long(file: Path, place: str) -> InputError:
    return InputError(f"{file}, {place}: a record may have {MAX_RECORD >> 20} Mi characters, and this has more")


def _lines(text: IO[str], file: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise _too_long(file, f"line {number}")
        yield line


def _json_records(text: IO[str], file: Path) -> Records:
    """Values one after another, as in JSON lines, or the items of one array."""
    decoder, buffer, at, line = json.JSONDecoder(), "", 0, 1
    in_an_array: bool | None = None
    while True:
        while at < len(buffer) and (buffer[at].isspace() or (in_an_array and buffer[at] in ",]")):
            in_an_array = in_an_array and buffer[at] != "]"
            line, at = line + (buffer[at] == "\n"), at + 1
        if in_an_array is None and at < len(buffer):
            in_an_array = buffer[at] == "["
            at += in_an_array
            continue
        try:
            record, end = decoder.raw_decode(buffer, at)
        except json.JSONDecodeError as error:
            # It may only be cut off by the buffer's end, which an error that a whole line follows is not.
            if len(buffer) - at > MAX_RECORD:
                raise _too_long(file, f"line {line}") from None
            more = "" if buffer.find("\n", error.pos) >= 0 else text.read(max(1 << 16, len(buffer) - at))
            if not more and at == len(buffer) and not in_an_array:
                return
            if not more:
                raise InputError(f"{file}, line {line}: not valid JSON: {error.msg}") from error
            buffer, at = buffer[at:] + more, 0
        else:
            yield f"line {line}", record
            line, at = line + buffer.count("\n", at, end), end


def _csv_records(text: IO[str], file: Path, form: Format, field: str) -> Records:
    csv.field_size_limit(MAX_RECORD)
    lines = _lines(text, file)
    head = list(islice(lines, _ROWS_ABOVE_A_HEADER))
    skipped, delimiter, names = _header_in(head, file, _DELIMITERS if form == "csv" else "\t", field)
    column, quoting = names.index(field.lower()), csv.QUOTE_NONE if form == "raw_tsv" else csv.QUOTE_MINIMAL
    # In a table of one column, no delimiter is known, and none is needed.
    delimiter = delimiter if len(names) > 1 else "\x1f"
    rows = csv.reader(chain(head[skipped:], lines), delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]
    try:
        for row in rows:
            place = f"line {skipped + rows.line_num}"
            if any(map(str.strip, row[len(names) :])) or (len(row) <= column and any(map(str.strip, row))):
                raise InputError(f"{file}, {place}: {len(row)} fields, and the header has {len(names)}")
            yield place, {field: row[column] if column < len(row) else ""}
    except csv.Error as error:
        hint = ". If its quotes are only text, set data.format=raw_tsv" if form == "tsv" else ""
        raise InputError(f"{file}, line {skipped + rows.line_num}: {error}{hint}") from error


def _header_in(head: list[str], file: Path, delimiters: str, field: str) -> tuple[int, str, list[str]]:
    """The header is the first line with the field's name in it. Give the lines up to it, its delimiter and names."""
    for number, line in enumerate(head, 1):
        for delimiter in delimiters:
            names = [name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter), [])]
            if field.lower() in names:
                return number, delimiter, names
    first = next((line.strip()[:200] for line in head if line.strip()), "")
    raise InputError(f'{file}: no column "{field}" in: {first}. `data.text_field` names the column{_IF_PROSE}')


def _table_records(file: Path, form: Format, field: str) -> Records:
    import pyarrow  # only here, since it starts a thread, and workers are forked

    with opened(file) as stream:
        try:
            source = pyarrow.BufferReader(stream.read()) if is_compressed(file) else pyarrow.OSFile(str(file))
            yield from _rows_of(source, form, field)
        except pyarrow.ArrowException as error:
            raise InputError(f"cannot read {file}: {error}") from error


def _rows_of(source: Any, form: Format, field: str) -> Records:
    import pyarrow.parquet
    from pyarrow import ipc

    if form == "parquet":
        table = pyarrow.parquet.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        wanted = [name for name in (field, *_CHATS) if name in table.schema_arrow.names][:1]
        batches = table.iter_batches(_ROWS_IN_A_BATCH, columns=wanted or None, use_threads=False)
    elif source.read_at(6, 0) == b"ARROW1":
        source.seek(0)
        reader = ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:  # as the datasets library saves them
        source.seek(0)
        batches = ipc.open_stream(source)
    pieces = (batch.slice(at, _ROWS_IN_A_BATCH) for batch in batches for at in range(0, len(batch), _ROWS_IN_A_BATCH))
    for number, record in enumerate(chain.from_iterable(piece.to_pylist() for piece in pieces), 1):
        if record.get(field, "") is not None:  # a table's blank cell
            yield f"row {number}", record


def _texts(records: Records, file: Path, field: str) -> Iterator[str]:
    for place, record in records:
        text = _text_of(record, field, f"{file}, {place}")
        if len(text) > MAX_RECORD:
            raise _too_long(file, place)
        yield text


def _text_of(record: Any, field: str, where: str) -> str:
    value, key = record, None
    if isinstance(record, dict):
        key = next((key for key in (field, *_CHATS) if key in record), None)
        if key is None:
            hint = f"It has: {', '.join(record)}. `data.text_field` names the key{_IF_PROSE}"
            raise InputError(f'{where}: no text under "{field}". {hint}')
        value = record[key]
    if isinstance(value, str):
        return value
    if isinstance(value, list) and None not in (turns := list(map(_turn, value))):
        return "".join(filter(None, turns))
    shown = json.dumps(value, default=str)[:60]
    if key is None:
        raise InputError(f"{where}: the record is {shown}, which is no text and no object")
    raise InputError(f'{where}: "{key}" is {shown}, which is no text and no chat. Mend or remove that record')


def _turn(message: Any) -> str | None:
    """One message of a chat, as OpenAI's and ShareGPT's records have it."""
    if not isinstance(message, dict) or not (role := message.get("role") or message.get("from")):
        return None
    content = message.get("content") or message.get("value") or ""
    if isinstance(content, list):
        content = "".join(part.get("text") or "" if isinstance(part, dict) else str(part) for part in content)
    return f"{role}: {content}\n"
