"""Recognises attention kernels by name."""

import re
from collections.abc import Iterable

from attnbench.attention.backend import Kernels
from attnbench.attention.registry import known_backends

# Inductor names its own elementwise kernels after their neighbours.
_GENERATED = re.compile(r"triton_(poi|red|per)_")


def families(names: Iterable[str]) -> dict[Kernels, list[str]]:
    """Sort kernels into the families that any backend states. Those of no family are left out."""
    known = dict.fromkeys(family for backend in known_backends() for family in backend.kernels or ())
    found: dict[Kernels, list[str]] = {}
    for name in sorted(names):
        family = next((family for family in known if re.search(family.pattern, name)), None)
        if family and not _GENERATED.match(name):
            found.setdefault(family, []).append(name)
    return found


def short_name(kernel: str) -> str:
    """Leave out a kernel's return type, template arguments and parameters."""
    name = re.sub(r"^void |\(anonymous namespace\)::", "", kernel)
    # CUTLASS has one launcher for everything, with the kernel as its argument.
    return re.split(r"[<(]", re.sub(r"^cutlass::device_kernel\w*<", "", name))[0].strip()
