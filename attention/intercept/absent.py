"""Lets a model import an attention library that this machine lacks. Other backends can still serve its calls."""

import sys
from collections.abc import Mapping
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from attnbench.attention.backend import UnavailableError
from attnbench.attention.intercept import flash_calls, natten_calls, xformers_calls
from attnbench.attention.intercept.dispatch import Route, stand_in

# Each package's modules, which all get its functions.
_LIBRARIES: dict[str, tuple[tuple[str, ...], Mapping[str, Route]]] = {
    "flash_attn": (("flash_attn_interface",), flash_calls.ROUTES),
    "xformers": (("ops", "ops.fmha", "ops.fmha.attn_bias"), xformers_calls.ROUTES),
    "natten": (("functional",), natten_calls.ROUTES),
}


class LowerTriangularMask:
    """xformers' causal mask, which its stand-in knows by name."""


def _not_installed(package: str, *arguments: Any, **named: Any) -> None:
    raise UnavailableError("missing", f"the model calls {package}, which is not installed: see `attnbench backends`")


def provide_for(error: BaseException | None) -> bool:
    """If this is a failed import of such a library, put stand-ins in its place. The import is then worth repeating."""
    package = (error.name or "").partition(".")[0] if isinstance(error, ImportError) else ""
    if package not in _LIBRARIES or getattr(sys.modules.get(package), "is_a_stand_in", False):
        return False
    inner, routes = _LIBRARIES[package]
    contents: dict[str, Any] = {name: stand_in(x, partial(_not_installed, package)) for name, x in routes.items()}
    if package == "xformers":
        contents["LowerTriangularMask"] = LowerTriangularMask
    for name in (package, *(f"{package}.{module}" for module in inner)):
        # flash-attn 4 alone makes a package of that name too, which keeps its own modules.
        module = sys.modules.setdefault(name, module_from_spec(ModuleSpec(name, None, is_package=True)))
        vars(module).update(contents, is_a_stand_in=True)
        parent, _, own = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], own, module)
    return True
