"""Text files as editors save them."""

import codecs

from attnbench.errors import InputError

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode(raw: bytes, name: str) -> str:
    """UTF-8, or what a byte order mark says, with every line ending as a line feed."""
    encoding = next((encoding for mark, encoding in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{name}, line {line}: not valid {encoding.removesuffix('-sig').upper()}. Save it as UTF-8"
        ) from error
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes: it is binary, or UTF-16 without a byte order mark. Save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
