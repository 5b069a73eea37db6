"""Prints the table in backends.md from the backends' own limits: python docs/backends_table.py"""

from attnbench.attention.catalog import BUILT_IN
from attnbench.attention.problem import FEATURES
from attnbench.attention.registry import get_backend


def table() -> str:
    lines = ["| backend | what it is | on a GPU | on CPU |", "|---|---|---|---|"]
    for backend in map(get_backend, BUILT_IN):
        limits = backend.limits
        half = "; bf16 or fp16" if limits.half_on_cuda else ""
        supports = [_in_words(limits.supports.get(device), limits.only) for device in ("cuda", "cpu")]
        lines.append(f"| `{backend.name}` | {backend.summary} | {supports[0]}{half} | {supports[1]} |")
    return "\n".join(lines)


def _in_words(supported: set[str] | None, only: str | None) -> str:
    if supported is None:
        return "no"
    lacking = [name for name in FEATURES if name not in supported]
    if len(lacking) < 4:
        return "all" + (f" but {', '.join(lacking)}" if lacking else "")
    named = ", ".join(name for name in FEATURES if name in supported and name != only)
    return f"only {only}, with {named}" if only else named


if __name__ == "__main__":
    print(table())
