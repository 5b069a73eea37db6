"""Which attention should I train with, for this model, on this GPU, and why?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attnbench.api import load, run
    from attnbench.errors import InputError
    from attnbench.timing.callback import Throughput
    from attnbench.verify.use import use

__version__ = "0.1.0"
__all__ = ["InputError", "Throughput", "load", "run", "use"]

_HOMES = {
    "InputError": "errors",
    "Throughput": "timing.callback",
    "load": "api",
    "run": "api",
    "use": "verify.use",
}


def __getattr__(name: str) -> Any:
    # On demand, since torch takes many seconds to import.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
