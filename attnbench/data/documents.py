"""Streams the documents of text files, JSON and tables."""

from collections.abc import Iterator
from pathlib import Path

from attnbench.config.data import Format
from attnbench.data.csv_records import DELIMITERS, HEADER_LINES, csv_records
from attnbench.data.files import opened
from attnbench.data.json_records import json_records
from attnbench.data.records import texts_of
from attnbench.data.table_records import table_records
from attnbench.errors import InputError
from attnbench.text import as_text

_IF_BINARY = "Save it as UTF-8, or name what it holds with data.format"


def documents_in(file: Path, form: Format | None, field: str, limit: int | None) -> Iterator[str]:
    """A plain file is one document, of which `limit` characters are read. Each record of any other is one."""
    if form in ("parquet", "arrow"):
        yield from texts_of(table_records(file, form, field), file, field)
        return
    with opened(file) as stream, as_text(stream, str(file), _IF_BINARY) as text:
        if form == "json":
            yield from texts_of(json_records(text, file, field), file, field)
        elif form in ("csv", "tsv", "raw_tsv"):
            yield from texts_of(csv_records(text, file, form, field), file, field)
        else:
            yield _prose(text.read(limit or -1), file, field, said=form == "text")


def _prose(text: str, file: Path, field: str, *, said: bool) -> str:
    if "\0" in text:
        raise InputError(f"{file} holds NUL bytes, so it is no text. Name what it holds with data.format")
    lines = [line for line in text[: 1 << 20].split("\n", HEADER_LINES + 2)[:-1] if line.strip()]
    if not said and (form := _looks_like(lines or [text[: 1 << 20]], field)):
        raise InputError(f"{file} looks like {form.upper()}. Set this to {form}, or to text", key="data.format")
    return text


def _looks_like(lines: list[str], field: str) -> Format | None:
    start = "".join("".join(lines[:3]).split())
    if start.startswith(('{"', '[{"')) and '":' in start:
        return "json"
    for place, line in enumerate(lines[:-1]):
        for delimiter in DELIMITERS:
            names = [name.strip(' "').lower() for name in line.split(delimiter)]
            is_a_header = (
                len(names) > 1 and field.lower() in names and all(name.isidentifier() for name in names if name)
            )
            if is_a_header and lines[place + 1].count(delimiter) >= len(names) - 1 and not line.endswith(delimiter):
                return "tsv" if delimiter == "\t" else "csv"
    return None
