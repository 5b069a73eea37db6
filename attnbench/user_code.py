"""Runs the Python files that a config names."""

import ast
import hashlib
import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import cache
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

from attnbench.attention.intercept.absent import provide_for
from attnbench.attention.registry import known_backends
from attnbench.errors import InputError
from attnbench.settings import did_you_mean, split_function


@cache
def run_file(path: Path) -> ModuleType:
    # Under its own name where that is free, so that two files that import each other share one module.
    name = path.stem.replace(".", "_")
    if (loaded := sys.modules.get(name)) and getattr(loaded, "__file__", None) == str(path):
        return loaded
    libraries = {backend.library.module.partition(".")[0] for backend in known_backends() if backend.library}
    if loaded or name in sys.stdlib_module_names or name in libraries or _would_hide_a_package(name, path):
        name += "_" + hashlib.sha256(bytes(path)).hexdigest()[:8]
    if any(isinstance(node, ast.ImportFrom) and node.level for node in _statements(path)):
        name = f"{_package_of(path)}.{name}"
    loader = SourceFileLoader(name, str(path))
    spec = spec_from_loader(name, loader)
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None)
        raise InputError(f"{path.name}{f', line {line}' if line else ''}: {type(error).__name__}: {error}") from error
    return module


def _would_hide_a_package(name: str, file: Path) -> bool:
    """As kernels.py would hide the package that transformers imports. A file beside it may want just that."""
    installed = find_spec(name) if name.isidentifier() else None
    if not installed or installed.origin in (None, str(file)):
        return False
    return not any(name in _imports(other) for other in file.parent.glob("*.py") if other != file and other.is_file())


def _imports(path: Path) -> set[str | None]:
    nodes = _statements(path)
    whole = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return whole | {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}


def _statements(path: Path) -> list[ast.AST]:
    try:
        return list(ast.walk(ast.parse(path.read_bytes())))
    except (SyntaxError, ValueError):
        return []  # running it says where


def _package_of(file: Path) -> str:
    """Makes the folders above a file with relative imports its packages, without running their `__init__.py`."""
    folders = [file.parent]
    while (folders[0].parent / "__init__.py").exists():
        folders.insert(0, folders[0].parent)
    sys.path.append(str(folders[0].parent))
    name = ""
    for folder in folders:
        name = f"{name}.{folder.name}" if name else f"{folder.name}_{hashlib.sha256(bytes(folder)).hexdigest()[:8]}"
        package = sys.modules.setdefault(name, ModuleType(name))
        package.__path__ = [str(folder)]
    return name


def mod_named(name: str, key: str, section: str) -> Callable[..., Any]:
    """A mask_mod or a score_mod."""
    function, wanted = function_named(name, section, key), ["b", "h", "q_idx", "kv_idx"]
    if key == "score_mod":
        wanted.insert(0, "score")
    try:
        inspect.signature(function).bind(*wanted)
    except TypeError:
        raise InputError(f"{name.rpartition(':')[2]} must take ({', '.join(wanted)})", key=f"{section}.{key}") from None
    return function


def function_named(name: str, section: str, key: str = "name") -> Callable[..., Any]:
    """`name` is FILE.py:FUNCTION, from that key in `section` of the config."""
    file, function = split_function(name) or ("", "")
    try:
        module = run_file(Path(file))
    except InputError as error:
        if not provide_for(error.__cause__):
            raise
        return function_named(name, section, key)
    if not callable(found := getattr(module, function, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(
            f'{Path(file).name} has no function "{function}". {did_you_mean(function, own)}', key=f"{section}.{key}"
        )
    return found  # type: ignore[no-any-return]


def call_with(function: Callable[..., Any], arguments: Mapping[str, Any], section: str) -> Any:
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise InputError(f"{function.__name__}{inspect.signature(function)}: {error}", key=f"{section}.args") from None
    return function(**arguments)
