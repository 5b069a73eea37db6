"""Tells from a function's source whether it returns a pair.

FlashAttention 3 returns `(out, lse)` in some builds and `out` in others, with the same parameters. A trial call would
need a GPU, and cannot be made while a graph is traced.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any


def always_returns_a_pair(function: Callable[..., Any]) -> bool:
    """Raises OSError, TypeError or AttributeError if there is no source to read."""
    function = inspect.unwrap(function)
    tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    returned = [node.value for node in ast.walk(tree) if isinstance(node, ast.Return)]
    return bool(returned) and all(_is_a_pair(value, function.__globals__) for value in returned)


def _is_a_pair(value: ast.expr | None, names: dict[str, Any]) -> bool:
    match value:
        case ast.Tuple():
            return True
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name), attr="apply")) if name in names:
            return always_returns_a_pair(names[name].forward)
        case ast.Call(func=ast.Name(id=name)) if inspect.isfunction(names.get(name)):
            return always_returns_a_pair(names[name])
    return False
