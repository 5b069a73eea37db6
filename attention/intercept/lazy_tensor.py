"""An object that travels in the place of a tensor, which is only asked for once somebody reads it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OPERATORS = (
    *(side + name for name in _ARITHMETIC for side in ("", "r")),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "bool", "float", "len", "getitem", "setitem"),
)


class LazyTensor:
    """A tensor's attributes and operators, and torch's functions, all go to `tensor()`."""

    def tensor(self) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        # The compiler, pickle and hooks ask any object for names of their own, which is no reading.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_read(args), **{name: _read(x) for name, x in (kwargs or {}).items()})


def _read(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)([_read(x) for x in value])
    return value.tensor() if isinstance(value, LazyTensor) else value


def _passed_on(name: str) -> Callable[..., Any]:
    def operator(self: LazyTensor, *others: Any) -> Any:
        return getattr(self.tensor(), name)(*_read(others))

    return operator


for _name in _OPERATORS:  # Python looks these up on the class, and never asks `__getattr__`
    setattr(LazyTensor, f"__{_name}__", _passed_on(f"__{_name}__"))
