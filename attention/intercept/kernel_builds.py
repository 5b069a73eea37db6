"""Puts stand-ins into the builds of FlashAttention that Hugging Face's `kernels` loads.

A build is imported from its file, under a name that is made up for it, so no finder sees it come. The function of
`kernels` that does so is wrapped instead. Its public ones cannot be, since some look at who calls them.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from attnbench.attention.intercept import flash_calls
from attnbench.attention.intercept.dispatch import stand_in

_IMPORTERS = ("_import_from_path", "import_from_path")  # the second in older releases


@dataclass(frozen=True)
class _Build:
    """How a build was loaded. Unpickling it loads the build again, and gives the module."""

    name: str
    importer: tuple[str, str]
    arguments: list[Any]
    named: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_again, (self.name, self.importer, self.arguments, self.named)


_builds: dict[ModuleType, _Build] = {}


def watch(kernels: ModuleType) -> None:
    for module in _modules_of(kernels):
        for name in _IMPORTERS:
            if (importer := vars(module).get(name)) and not hasattr(importer, "is_watched"):
                setattr(module, name, _watched(importer))


def _watched(importer: Callable[..., ModuleType]) -> Callable[..., ModuleType]:
    @wraps(importer)
    def load(*arguments: Any, **named: Any) -> ModuleType:
        package = importer(*arguments, **named)
        if package not in _builds:
            where = (importer.__module__, importer.__name__)
            _builds[package] = _Build(package.__name__, where, list(map(_portable, arguments)), _portable(named))
            _replace_functions(package)
        return package

    vars(load)["is_watched"] = True
    return load


def _replace_functions(package: ModuleType) -> None:
    modules = _modules_of(package)
    for name in flash_calls.ROUTES:
        homes = [module for module in modules if callable(vars(module).get(name))]
        # Only the outermost and its copies: an inner function of that name is what the outer one calls.
        if homes and not hasattr(original := vars(homes[0])[name], "original"):
            route = flash_calls.route_for(name, original)
            vars(route)["build"] = _builds[package]  # so a process that opens a recorded call has its real function
            replacement = stand_in(route, original)
            for home in homes:
                if vars(home)[name] is original:
                    setattr(home, name, replacement)


def _modules_of(package: ModuleType) -> list[ModuleType]:
    inner = sorted(name for name in list(sys.modules) if name.startswith(f"{package.__name__}."))
    return [package, *filter(None, map(sys.modules.get, inner))]


def _portable(value: Any) -> Any:
    """An argument of the importer, as another process can use it. A build's dependencies are builds too."""
    if isinstance(value, dict):
        return {name: _portable(x) for name, x in value.items()}
    if isinstance(value, ModuleType):
        return _builds.get(value, value)
    if type(value).__name__ == "RepoInfo":  # it only says where the files came from, and holds a native object
        return None
    return value.absolute() if isinstance(value, Path) else value


def _load_again(name: str, importer: tuple[str, str], arguments: list[Any], named: dict[str, Any]) -> ModuleType:
    if name not in sys.modules:
        package = getattr(import_module(importer[0]), importer[1])(*arguments, **named)
        for module in _modules_of(package):  # older releases make up another name in each process
            sys.modules[name + module.__name__.removeprefix(package.__name__)] = module
    return sys.modules[name]
