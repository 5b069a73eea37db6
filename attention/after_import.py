"""Changes a module as soon as someone has imported it. Importing it ourselves could take seconds, or start CUDA."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


class _Once:
    """A finder of `sys.meta_path`. It has no base class, since importing `importlib.abc` would slow every start."""

    def __init__(self, name: str, change: Callable[[Any], None]) -> None:
        self.name, self.change, self.searching = name, change, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return spec
        run = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            run(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self.change(module)

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def after_import(name: str, change: Callable[[Any], None]) -> None:
    """Call `change` with the module of this name: now if it has been imported, or else once it is."""
    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Once(name, change))


def _stay_ahead_of_comet(patching: Any) -> None:
    """Comet puts a finder first that loads torch and other libraries without asking the finders behind it."""
    start = patching.CometModuleFinder.start

    def start_behind_ours(finder: Any) -> None:
        start(finder)
        sys.meta_path.sort(key=lambda other: not isinstance(other, _Once))

    patching.CometModuleFinder.start = start_behind_ours


after_import("comet_ml.monkey_patching", _stay_ahead_of_comet)
