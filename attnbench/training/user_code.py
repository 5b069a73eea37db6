"""Runs the Python files that a config names."""

import hashlib
import sys
import traceback
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from attnbench.errors import InputError


@cache
def run_file(path: Path) -> ModuleType:
    # Under its own name where that is free, so that two files that import each other share one module.
    name = path.stem.replace(".", "_")
    if (loaded := sys.modules.get(name)) and getattr(loaded, "__file__", None) == str(path):
        return loaded
    if loaded or name in sys.stdlib_module_names or name in ("flash_attn", "xformers", "natten", "triton", "fla"):
        name += "_" + hashlib.sha256(bytes(path)).hexdigest()[:8]
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        loader.exec_module(module)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        raise InputError(f"{path.name}{f', line {line}' if line else ''}: {type(error).__name__}: {error}") from error
    return module
