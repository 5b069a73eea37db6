"""The releases that some features need. The install takes older ones too, so that it leaves a script's own alone."""

import re
from functools import cache
from importlib import metadata

from attnbench.errors import InputError

_LEAST = {"lightning": (2, 6), "transformers": (5, 17)}


@cache
def installed(package: str) -> str:
    return metadata.version(package)


def require_recent(package: str, feature: str) -> None:
    least, found = _LEAST[package], installed(package)
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < least:
        number = ".".join(map(str, least))
        raise InputError(
            f"{feature} needs {package} {number} or newer, and this environment has {found}. "
            f"Run `pip install '{package}>={number}'`, or rank a training script, which works with either"
        )
