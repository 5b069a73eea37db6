"""Python runs this as it starts, in every process of a script's command, since its folder is on PYTHONPATH.

That Python may be old, or lack attnbench. So this file and those that it loads by path need only the standard library.
"""

from __future__ import annotations

import json
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).resolve().parent


def _load(file: Path) -> Any:
    spec = spec_from_file_location(f"_attnbench_{file.stem}", file)
    assert spec
    assert spec.loader
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _get_in(orders: dict[str, Any]) -> None:
    after_import = _load(_HERE.parent.parent / "attention" / "after_import.py").after_import
    stop = sys.exit
    if orders["task"] != "exec":
        guard = _load(_HERE.parent / "guard.py").Guard(orders)
        guard.install(after_import)
        _load(_HERE.parent / "trackers.py").switch_off(after_import, Path(orders["folder"]))
        stop = guard.stop

    def on_torch(torch: ModuleType) -> None:
        if any("compile_worker" in word for word in sys.argv[:1]):
            return
        try:
            from attnbench.script.inside import enter
        except ImportError as error:
            stop(
                f"the script's Python, {sys.executable}, cannot import attnbench ({error}). "
                "Install attnbench into that environment, and run the command from there"
            )
        enter(orders)

    after_import("torch", on_torch)


def _run_the_one_that_this_hides() -> None:
    spec = PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != _HERE]
    if "ATTNBENCH_ORDERS" in os.environ:
        _get_in(json.loads(os.environ["ATTNBENCH_ORDERS"]))
    _run_the_one_that_this_hides()
