"""A table of plain text, which the terminal, Markdown and HTML each lay out in their way."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Grid:
    title: str
    headings: list[str]
    rows: list[list[str]]  # a short row's last entry runs on to the end
