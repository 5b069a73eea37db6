"""What all settings share: strict records, and values as people type them."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class SettingError(ValueError):
    """A check across several keys, blamed on the one that is best changed."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, serialize_by_alias=True
    )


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
