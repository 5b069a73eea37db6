"""Text files as editors save them."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from attnbench.errors import InputError


@contextmanager
def as_text(stream: io.BufferedReader, name: str, advice: str = "Save it as UTF-8") -> Iterator[IO[str]]:
    """UTF-8, or what a byte order mark says, with every line ending as a line feed."""
    encoding = json.detect_encoding(stream.peek(4)[:4])
    if encoding.endswith(("-le", "-be")):  # which it guesses from NUL bytes
        raise InputError(f"{name} holds NUL bytes: it is binary, or UTF-16 without a byte order mark. {advice}")
    text = io.TextIOWrapper(stream, encoding)
    try:
        yield text
    except UnicodeError as error:
        place = ""
        if stream.seekable():
            text.seek(0)
            text.reconfigure(errors="replace")
            place = next((f", line {number}" for number, line in enumerate(text, 1) if "\ufffd" in line), "")
        raise InputError(f"{name}{place}: not valid {encoding.removesuffix('-sig').upper()}. {advice}") from error
