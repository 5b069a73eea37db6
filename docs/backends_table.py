"""Writes the tables in backends.md from what the backends say of themselves: python docs/backends_table.py"""

import re
from collections.abc import Set
from pathlib import Path

from attnbench.attention.backend import Backend, Library
from attnbench.attention.catalog import BUILT_IN, FEATURES
from attnbench.attention.registry import get_backend

PAGE = Path(__file__).with_name("backends.md")


def what_each_does(backends: list[Backend]) -> list[str]:
    lines = ["| backend | what it is | on a GPU | on CPU |", "|---|---|---|---|"]
    for backend in backends:
        limits = backend.limits
        half = "; bf16 or fp16" if limits.half_on_cuda else ""
        supports = [_in_words(limits.supports.get(device), limits.only) for device in ("cuda", "cpu")]
        lines.append(f"| `{backend.name}` | {backend.summary} | {supports[0]}{half} | {supports[1]} |")
    return lines


def _in_words(supported: Set[str] | None, only: str | None) -> str:
    if supported is None:
        return "no"
    lacking = [name for name in FEATURES if name not in supported]
    if len(lacking) < len(supported):
        return "all" + (f" but {', '.join(lacking)}" if lacking else "")
    named = ", ".join(name for name in FEATURES if name in supported and name != only)
    return f"only {only}, with {named}" if only else named


def libraries(backends: list[Backend]) -> list[str]:
    users: dict[Library, list[str]] = {}
    for backend in backends:
        if backend.library:
            users.setdefault(backend.library, []).append(f"`{backend.name}`")
    rows = [f"| {', '.join(names)} | `{library.install}` | {library.note} |" for library, names in users.items()]
    return ["| backends | command | note |", "|---|---|---|", *rows]


def options(backends: list[Backend]) -> list[str]:
    takers: dict[tuple[str, str], list[str]] = {}
    for backend in backends:
        for name, option in backend.options.items():
            takers.setdefault((name, option.meaning), []).append(f"`{backend.name}`")
    alike: dict[tuple[str, str], list[str]] = {}
    for (name, meaning), names in takers.items():
        alike.setdefault((", ".join(names), meaning), []).append(f"`{name}`")
    rows = [f"| {', '.join(names)} | {who} | {meaning} |" for (who, meaning), names in alike.items()]
    return ["| option | backends | meaning |", "|---|---|---|", *rows]


def current_page() -> str:
    """The page, with each table replaced by the one that has the same heading."""
    page, backends = PAGE.read_text(encoding="utf-8"), [get_backend(name) for name in BUILT_IN]
    for lines in (what_each_does(backends), options(backends), libraries(backends)):
        table = re.search(re.escape(lines[0]) + r"(\n\|.*)+", page)
        assert table, f"{PAGE.name} has no table that starts with {lines[0]}"
        page = page.replace(table[0], "\n".join(lines))
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
