"""The names of the backends and of the features, and the form of options and mixes, known without torch."""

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
    "natten_blackwell": "natten",
    "linear_chunked": "linear_chunked",
    "fast_transformers": "fast_transformers",
    "fla": "fla",
    "fused_bias": "fused",
    "fused_linear": "fused",
}
UNFUSED = ("sdpa_math", "naive")  # they hold the whole score matrix

# What a problem can ask for beyond plain, full softmax attention.
FEATURES = {
    "causal": "causal attention",
    "window": "sliding windows",
    "padded": "padded batches",
    "packed": "packed documents",
    "bias": "a trained bias",
    "mask": "arbitrary masks",
    "neighborhood": "neighborhoods",
    "linear": "linear attention",
    "dropout": "dropout",
    "gqa": "grouped KV heads",
    "cross": "unequal query and key lengths",
    "padded_keys": "padded keys of another sequence",
    "softcap": "a soft cap on the scores",
    "sinks": "attention sinks",
    "alibi": "ALiBi",
    "chunk": "chunks",
    "mask_mod": "a prefix or another mask that is a function",
    "score_mod": "a score_mod",
}
DEFAULT = "default"  # in a mix: the calls that no other key takes
BEST = "best"  # in place of a backend: the mix of those that are fastest for each kind of call
AS_IS = "as_is"  # in place of a backend: the user's model with nothing swapped
RESERVED = frozenset({*BUILT_IN, AS_IS, BEST, "all"})  # no plugin may have one of these names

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


def checked_mix(mix: Mapping[str, str]) -> dict[str, str]:
    """A mix names a backend for each feature, or for several joined by +. Return it with the default first."""
    for key, name in mix.items():
        if unknown := [feature for feature in key.split("+") if key != DEFAULT and feature not in FEATURES]:
            raise ValueError(f'"{unknown[0]}" is no feature. A mix has the keys {DEFAULT}, {", ".join(FEATURES)}')
        if name in (AS_IS, BEST, "all"):
            raise ValueError(f"{name} cannot be part of a mix")
    if DEFAULT not in mix:
        raise ValueError(f"a mix needs a `{DEFAULT}`, for the calls that no other key takes")
    return {DEFAULT: mix[DEFAULT], **mix}


def name_of(choice: str | Mapping[str, str]) -> str:
    """A backend's name, or a mix as it is written in a config."""
    return choice if isinstance(choice, str) else "{" + ", ".join(f"{key}: {x}" for key, x in choice.items()) + "}"
