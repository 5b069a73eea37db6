"""Changes the functions that hold a product of attention, so that this product goes through a function of ours.

`att = q @ k.mT` becomes `att = __attnbench_product__(3, None, q, k.mT)`, where 3 is the place's number. Nothing else in
the function changes, not even its line numbers, and no file is written.
"""

import ast
import dis
import linecache
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from attnbench.attention.live_objects import live_objects

_NAME = "__attnbench_product__"


class Position(NamedTuple):
    """Where a product's expression ends. Where it starts depends on the version of Python."""

    file: str
    line: int
    column: int
    is_operator: bool

    @classmethod
    def running_in(cls, frame: FrameType) -> "Position":
        code = frame.f_code
        _, line, _, column = next(islice(code.co_positions(), frame.f_lasti // 2, None))
        is_operator = dis.opname[code.co_code[frame.f_lasti]] == "BINARY_OP"
        return cls(code.co_filename, line or 0, column or 0, is_operator)


@dataclass(frozen=True)
class Place:
    """A first or a second product in somebody's code, and what the search has seen there."""

    position: Position
    begins: bool = False  # it is a first product
    is_causal: bool = False  # each mask that was one square for all rows and heads said just that
    takes_any_layout: bool = False  # the code copies the second product's result into the layout that it needs

    @property
    def where(self) -> str:
        return f"{Path(self.position.file).name}:{self.position.line}"


PLACES: list[Place] = []
_as_written: dict[CodeType, CodeType] = {}  # for each code that we have made


def rewrite(places: list[Place], product: Callable[..., Any]) -> None:
    """Send the products at these places through `product`, in all functions that hold them."""
    for place in places:
        if (number := _numbers().get(place.position)) is None:
            PLACES.append(place)
        else:
            PLACES[number] = place
    files = {place.position.file: _rewritten(place.position.file, _numbers()) for place in places}
    for function in live_objects(FunctionType) if files else ():
        code = function.__code__
        if code.co_filename in files and (new := files[code.co_filename].get(original := _as_written.get(code, code))):
            _as_written[new] = original
            function.__code__, function.__globals__[_NAME] = new, product


def can_rewrite(position: Position, code: CodeType) -> bool:
    """It takes the source of this very code."""
    return _as_written.get(code, code) in _rewritten(position.file, {position: 0})


def _numbers() -> dict[Position, int]:
    return {place.position: number for number, place in enumerate(PLACES)}


def _rewritten(file: str, numbers: dict[Position, int]) -> dict[CodeType, CodeType]:
    """Map each code that changes. The whole file is compiled, since a function's code depends on its surroundings."""
    source = "".join(linecache.getlines(file))
    changed = ast.fix_missing_locations(_Products(file, numbers).visit(ast.parse(source)))
    before, after = (compile(x, file, "exec", dont_inherit=True) for x in (source, changed))
    return {old: new for old, new in zip(_codes(before), _codes(after), strict=True) if old != new}


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


class _Products(ast.NodeTransformer):
    def __init__(self, file: str, numbers: dict[Position, int]) -> None:
        self.file, self.numbers = file, numbers

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        is_product = isinstance(node.op, ast.MatMult)
        return self._redirected(node, [ast.Constant(None), node.left, node.right], []) if is_product else node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        return self._redirected(node, [node.func, *node.args], node.keywords)

    def _redirected(self, node: ast.expr, arguments: list[ast.expr], keywords: list[ast.keyword]) -> ast.expr:
        position = Position(self.file, node.end_lineno or 0, node.end_col_offset or 0, isinstance(node, ast.BinOp))
        if (number := self.numbers.get(position)) is None:
            return node
        call = ast.Call(ast.Name(_NAME, ast.Load()), [ast.Constant(number), *arguments], keywords)
        return ast.copy_location(call, node)
