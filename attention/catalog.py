"""The names of the backends and the form of their options, known without importing torch."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

ENTRY_POINT_GROUP = "attnbench.backends"

# Name: the file under backends/ whose BACKENDS holds it.
BUILT_IN = {
    "sdpa": "sdpa",
    "sdpa_flash": "sdpa",
    "sdpa_cudnn": "sdpa",
    "sdpa_efficient": "sdpa",
    "sdpa_math": "sdpa",
    "naive": "naive",
    "nested": "torch_varlen",
    "torch_varlen": "torch_varlen",
    "flex": "flex",
    "flex_flash": "flex",
    "flash_attn": "flash_attn",
    "flash_attn_3": "flash_attn_3",
    "flash_attn_4": "flash_attn_4",
    "xformers": "xformers",
    "natten": "natten",
    "natten_cutlass": "natten",
    "natten_hopper": "natten",
    "linear_chunked": "linear_chunked",
    "fast_transformers": "fast_transformers",
    "fla": "fla",
    "fused_bias": "fused",
    "fused_linear": "fused",
}

AS_IS = "as_is"  # in place of a backend: the user's model with nothing swapped
# Names that the first release left free. A plugin that has one of them keeps it.
YIELDS_TO_PLUGINS = frozenset({"flash_attn_3", "flash_attn_4", "flex_flash", AS_IS, "best"})

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list of whole numbers",
}


@dataclass(frozen=True)
class Option:
    """A setting of one backend."""

    kind: type  # bool, int, float, str, or tuple for one whole number an axis
    meaning: str
    default: Any = None  # None leaves the choice to the backend


def checked_options(backend: str, known: Mapping[str, Option], chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as the backend reads them, or raise ValueError."""
    values = {}
    for name, value in chosen.items():
        if name not in known:
            raise ValueError(f"{backend} has no option {name}. It has: {', '.join(known) or 'none'}")
        kind = known[name].kind
        fits = type(value) is kind or (kind is float and type(value) is int)
        if kind is tuple:
            fits = isinstance(value, list | tuple) and bool(value) and all(type(x) is int and x > 0 for x in value)
        if not fits:
            raise ValueError(f"{backend}'s option {name} takes {_KINDS.get(kind, kind.__name__)}, not {value!r}")
        values[name] = kind(value)
    return values


def unknown_backend(name: str, known: Iterable[str]) -> str:
    known = list(known)
    guesses = [longer for longer in known if longer.startswith(name)] or get_close_matches(name, known, n=1)
    hint = f' Did you mean "{guesses[0]}"?' if guesses else ""
    return f'unknown backend "{name}".{hint} `attnbench backends` lists them.'
