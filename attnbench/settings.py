"""What all settings share: strict records, the roles of their keys, and values as people type them."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

Key = tuple[str, ...]  # ("train", "lr") for `train.lr`
SetsApart = Literal["groups", "rows", "compared rows", "nothing"]


class SettingError(ValueError):
    """Several keys do not fit together. `key` is the one that the user should change."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, serialize_by_alias=True
    )


@dataclass(frozen=True)
class Role:
    """What a key means for a ranking. It stands in the field's `Annotated`, and holds for all keys below it."""

    # What cells that differ in this key are: in different groups, rows of one group that each have their own baseline,
    # rows that share a baseline, or the same cell.
    sets_apart: SetsApart = "groups"
    only_for: Literal["models", "scripts"] | None = None  # the operator counts as a model
    change: str | None = None  # the module in attnbench/changes/ that applies it to a script, despite `only_for`
    starts: bool = False  # it decides how the process is started
    in_labels: bool = True
    entry: str | None = None  # the role is that of this one entry of a mapping


def roles_in(record: BaseModel | type[BaseModel]) -> dict[Key, Role]:
    """Collect the roles of a record's keys and of its sections' keys. A class has only its fixed sections."""
    found: dict[Key, Role] = {}
    for name, field in (record if isinstance(record, type) else type(record)).model_fields.items():
        key = field.alias or name
        found |= {(key, x.entry) if x.entry else (key,): x for x in field.metadata if isinstance(x, Role)}
        section = field.default if isinstance(record, type) else getattr(record, name)
        if isinstance(section, BaseModel):
            found |= {(key, *inner): role for inner, role in roles_in(section).items()}
    return found


def keys_given(record: BaseModel) -> list[Key]:
    """List the keys that were set, even to their default."""
    found: list[Key] = []
    for name in record.model_fields_set:
        key, value = type(record).model_fields[name].alias or name, getattr(record, name)
        found += [(key, *inner) for inner in keys_given(value)] if isinstance(value, BaseModel) else [(key,)]
    return found


def within(key: Key, outer: Key) -> bool:
    return key[: len(outer)] == outer


def picked(tree: dict[str, Any], keys: Collection[Key]) -> dict[str, Any]:
    """Copy nested settings with these keys alone."""
    found = {}
    for name, value in tree.items():
        if (name,) in keys:
            found[name] = value
        elif (inner := [key[1:] for key in keys if key[0] == name]) and (part := picked(value, inner)):
            found[name] = part
    return found


def without(tree: dict[str, Any], keys: Collection[Key]) -> dict[str, Any]:
    """Copy nested settings without these keys, and without the sections that held nothing else."""
    found = {name: value for name, value in tree.items() if (name,) not in keys}
    for name, value in list(found.items()):
        if isinstance(value, dict) and (inner := [key[1:] for key in keys if key[0] == name]):
            found[name] = without(value, inner)
            if not found[name]:
                del found[name]
    return found


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    guesses = get_close_matches(word.lower(), choices, n=1)
    return f'Did you mean "{guesses[0]}"?' if guesses else f"There are: {', '.join(choices)}."


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value


def _count(value: Any) -> Any:
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+) ?[kK]", value.strip())):
        return int(match[1]) * 1024
    if isinstance(value, str) and re.fullmatch(r"\d+[.,]\d{3}", value.strip()):
        raise ValueError(f"write {value} without a thousands separator")
    return _number(value)


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Lowered = BeforeValidator(_lower)
Named = BeforeValidator(lambda value: _lower(value).replace("-", "_") if isinstance(value, str) else value)
Listed = BeforeValidator(_listed)
Count = Annotated[int, Field(ge=1), BeforeValidator(_count)]
Whole = Annotated[int, Field(ge=0), BeforeValidator(_count)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Rate = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]


_PRECISIONS = {
    "32-true": ("32", "fp32", "float32"),
    "bf16-mixed": ("bf16", "bfloat16"),
    "16-mixed": ("16", "fp16", "float16", "fp16-mixed"),
}
_BYTES = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}


def _precision(value: Any) -> Any:
    text = str(value).strip().lower().replace("_", "-")
    return next((name for name, aliases in _PRECISIONS.items() if text in aliases), text)


def _compile_mode(value: Any) -> Any:
    text = str(value).strip().lower().replace("_", "-")
    if text in ("off", "false", "no", "none"):
        return "eager"
    return "inductor" if text in ("on", "true", "yes", "default") else text.replace("aot-eager", "aot_eager")


def _with_unit(value: Any, units: dict[str, Any], example: str) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+\.?\d*) ?([a-z]+)", value.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f'cannot read "{value}"; write it like {example}')
    return float(match[1]) * units[match[2]]


def _size(value: Any) -> Any:
    size = _with_unit(value, _BYTES, "24GiB")
    if isinstance(size, int | float) and size < 2**20:
        raise ValueError(f"{value} is less than 1 MiB; give a unit, as in 24GiB")
    return round(size) if isinstance(size, float) else size


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", value := "cuda" if value == "gpu" else value):
        raise ValueError(f'"{value}" is none of auto, cpu, cuda and cuda:N')
    return value


Precision = Annotated[Literal["32-true", "bf16-mixed", "16-mixed", "bf16-true"], BeforeValidator(_precision)]
CompileMode = Annotated[
    Literal["eager", "inductor", "reduce-overhead", "max-autotune", "aot_eager"], BeforeValidator(_compile_mode)
]
Seconds = Annotated[Positive, BeforeValidator(lambda value: _with_unit(value, _SECONDS, "90s, 10m or 2h"))]
Bytes = Annotated[int, BeforeValidator(_size)]
BackendName = Annotated[str, Named]
DeviceName = Annotated[str, Lowered, AfterValidator(_device)]


_FUNCTION = re.compile(r"(.+\.py):([^\W\d]\w*)")


def split_function(name: Any) -> tuple[str, str] | None:
    """Split FILE.py:FUNCTION into its file and its function. Give None for anything else."""
    match = _FUNCTION.fullmatch(name.strip()) if isinstance(name, str) else None
    return (match[1], match[2]) if match else None


def _names_a_function(name: str) -> str:
    if not split_function(name):
        raise ValueError(f'"{name}" must name a file and a function in it, as in my_model.py:build')
    return name


FunctionName = Annotated[str, AfterValidator(_names_a_function)]
