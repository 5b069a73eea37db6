"""Streams the rows of CSV and TSV files.

The csv module parses them. It reads much without an error that was meant otherwise, such as a stray quote that runs
over several rows. So each row is compared with the lines that it came from, and refused if it has two readings.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import IO

from attnbench.config.data import Format
from attnbench.data.records import IF_PROSE, MAX_RECORD, Records, too_long
from attnbench.errors import InputError

HEADER_LINES = 20  # the header is among this many
DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_NAME = re.compile(r"[^\W\d][\w.:-]*( [\w.-]+)?")  # of a column: one or two words


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    names: list[str]
    is_spaced: bool  # as in `id, text`


def csv_records(text: IO[str], file: Path, form: Format, field: str) -> Records:
    csv.field_size_limit(MAX_RECORD)
    lines = _lines(text, file)
    head = list(islice(lines, HEADER_LINES))
    header = _header_in(head, file, "\t" if form == "raw_tsv" else DELIMITERS, field)
    column, quotes = _column_of(field, header.names, file), _Quotes(header)
    titles, names = head[: header.line - 1], sorted(_names(header.names))
    for number, row, source in _rows(chain(head[header.line :], lines), header, file, form):
        where, width = f"{file}, line {number}", len(header.names)
        if len(source) == 1 and source[0] in titles:
            continue  # the title of a file that was appended
        if sorted(_names(row)) == names:
            # The header of a file that was appended, which may order its columns differently.
            column = _column_of(field, [name.strip() for name in row], file)
            continue
        if not any(map(str.strip, row)):
            continue
        # A line without a delimiter is a footer, or the rest of a text that was not quoted.
        if any(map(str.strip, row[width:])) or len(row) <= column or len(row) == 1 < len(names):
            raise InputError(
                f"{where}: {len(row)} fields, and the header has {width}. "
                "Quote a text that holds a delimiter or a line break, add any missing fields, or remove the row"
            )
        if row[column] == field and all(_NAME.fullmatch(cell) for cell in row if cell):
            raise InputError(f"{where} looks like another table's header. Split the file there, or remove the row")
        if form != "raw_tsv" and (doubt := quotes.doubt(row[column], source)):
            raise InputError(f"{where}: {doubt}")
        yield f"line {number}", {field: row[column]}


def _lines(text: IO[str], file: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD + 1), ""), 1):
        if len(line) > MAX_RECORD:
            raise too_long(file, f"line {number}")
        yield line


def _rows(
    lines: Iterator[str], header: _Header, file: Path, form: Format
) -> Iterator[tuple[int, list[str], list[str]]]:
    """Each row below the header: the number of its first line, its cells, and its lines as they were written."""
    source: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            # Files that were joined keep their byte order marks, at the start of a row.
            source.append(line if source else line.removeprefix("\ufeff"))
            yield source[-1]

    rows = csv.reader(
        remembered(),
        delimiter=header.delimiter,
        skipinitialspace=header.is_spaced,
        quoting=csv.QUOTE_NONE if form == "raw_tsv" else csv.QUOTE_MINIMAL,
        strict=True,
    )
    number = header.line + 1
    try:
        for row in rows:
            yield number, row, source.copy()
            number += len(source)
            source.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(file, f"line {number}") from error
        if any('\\"' in line for line in source):
            cause = (
                'a quote is escaped as \\", and CSV writes it as "". '
                "Export the file again with doubled quotes (in Spark, escape='\"'), or as JSON lines"
            )
        else:
            cause = f"a quote opens a cell, and none closes it at the cell's end. {_if_quotes_are_text(header)}"
        raise InputError(f"{file}, line {number}: {cause}") from error


def _if_quotes_are_text(header: _Header) -> str:
    if header.delimiter in ("\t", _NO_DELIMITER):
        return "If the file's quotes are only text, set data.format=raw_tsv"
    return 'If the quote is text, write it as "" and put the whole cell in quotes'


class _Quotes:
    """Follows how a file uses quotes, to tell those that enclose a cell from those that are text."""

    def __init__(self, header: _Header) -> None:
        self.header = header
        self.is_quoted_properly = False  # a cell had doubled quotes or a true line break, so a CSV writer made it
        self.has_bare_quotes = False
        self.has_enclosed_cells = False

    def doubt(self, cell: str, source: list[str]) -> str | None:
        """Say why the row that was read from the lines `source` may be misread, if it may. `cell` is its text."""
        written = "".join(source)
        if '"' not in written:
            return None
        is_enclosed = '"' + cell.replace('"', '""') + '"' in written and bool(cell)
        self.is_quoted_properly |= is_enclosed and '"' in cell
        if len(source) > 1 and (not self.is_quoted_properly or self._are_numbered(source)):
            if all(self._is_a_row(line, source[0]) for line in source if line.strip()):
                return (
                    f"a quote joins {len(source)} lines, each of which looks like a row. "
                    f"{_if_quotes_are_text(self.header)}. If they are one text, save the file as JSON lines"
                )
            self.is_quoted_properly = True
        if self.header.delimiter != "\t":
            if not is_enclosed and re.match(' +"', cell):
                return "a space stands before the opening quote. Remove it, or space the header in the same way"
            return None
        self.has_enclosed_cells |= is_enclosed
        self.has_bare_quotes |= '"' in cell and not is_enclosed
        if self.has_enclosed_cells and self.has_bare_quotes and not self.is_quoted_properly:
            return f"some quotes enclose a cell, and others are text. {_if_quotes_are_text(self.header)}"
        return None

    def _are_numbered(self, lines: list[str]) -> bool:
        """Ids that count on show a stray quote even among proper ones, as an edit by hand leaves it."""
        ids = [line.partition(self.header.delimiter)[0] for line in lines if line.strip()]
        if not all(re.fullmatch(r"\d{1,20}", each) for each in ids):
            return False
        return all(int(after) == int(before) + 1 for before, after in pairwise(ids))

    def _is_a_row(self, line: str, first_line: str) -> bool:
        cells = line.split(self.header.delimiter)
        if not 1 < len(self.header.names) <= len(cells):
            return False
        # A comma in prose has a space after it, and a tab in code has nothing before it.
        is_prose = cells[1].startswith(" ") and not self.header.is_spaced and self.header.delimiter != "\t"
        is_indented = not cells[0] and not first_line.startswith(self.header.delimiter)
        return not is_prose and not is_indented


def _names(row: list[str]) -> list[str]:
    return [name.strip().lower() for name in row if name.strip()]


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]


def _column_of(field: str, names: list[str], file: Path) -> int:
    columns = [at for at, name in enumerate(names) if name == field]
    columns = columns or [at for at, name in enumerate(names) if name.lower() == field.lower()]
    if len(columns) > 1:
        raise InputError(f'{file}: {len(columns)} columns are named "{field}". Rename all but the one to read')
    return columns[0]


def _header_in(head: list[str], file: Path, delimiters: str, field: str) -> _Header:
    """The header is the first line with the field's name in it, provided that only a title stands above it."""
    for number, line in enumerate(head, 1):
        for delimiter in delimiters:
            names = _cells(line, delimiter)
            if field.lower() not in _names(names):
                continue
            header = _Header(number, delimiter, names, f"{delimiter} " in line and _is_spaced(line, delimiter))
            if other := _table_above(head[: number - 1], header):
                raise InputError(
                    f'{file}: no column "{field}" in: {other}. `data.text_field` names the column. '
                    f"If line {number} is the header, remove the lines above it"
                )
            # In a table of one column, no delimiter is known, and none is needed.
            return header if len(names) > 1 else replace(header, delimiter=_NO_DELIMITER)
    first = next((line.strip()[:200] for line in head if line.strip()), "")
    raise InputError(f'{file}: no column "{field}" in: {first}. `data.text_field` names the column{IF_PROSE}')


def _is_spaced(line: str, delimiter: str) -> bool:
    return all(name.startswith(" ") for name in line.split(delimiter)[1:] if name.strip())


def _table_above(lines: list[str], header: _Header) -> str | None:
    """Find a line which shows that the table began earlier, so that `header` is a row with the field's name in it."""
    has_numbers = any(name.isdigit() for name in header.names)
    for line in filter(str.strip, lines):
        for delimiter in header.delimiter if len(header.names) > 1 else DELIMITERS:
            cells = _cells(line, delimiter)
            # A spreadsheet pads a title with blank cells.
            fills_the_width = len(cells) >= len(header.names) and bool(cells[len(header.names) - 1] or cells[-1])
            if fills_the_width and (has_numbers or all(_NAME.fullmatch(cell) for cell in cells if cell)):
                return line.strip()[:200]
    return None
