"""Reads YAML into nodes that remember where they were written."""

import codecs
import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from attnbench.errors import InputError
from attnbench.text import as_text

MAX_BYTES = 64 * 1024
MAX_DEPTH = 16
MAX_NODES = 20_000  # with aliases expanded

_INTEGER = re.compile(r"[-+]?\d+(_\d+)*")
_FLOAT = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d+)?")
_THOUSANDS = re.compile(r"0\d\d")
# Another program reads these values, and must get 007, 8.10 and true as they were typed.
_PASSED_ON = re.compile(r"(on_cpu\.)?(sweep\.(add\.|skip\.)?|baseline\.)?((vars|env)\..+|script\.command)")
_USUAL_CAUSES = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "this line or the one before it has a no-break space, as text copied from a page often does",
    "```": "remove the Markdown fence",
}
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


@dataclass(frozen=True)
class Place:
    label: str  # "gpt2.yaml, line 7", or the argument
    folder: Path  # relative paths start here

    def error(self, message: str) -> InputError:
        return InputError(f"{self.label}: {message}")


@dataclass(frozen=True)
class Node:
    value: Any  # a scalar, a list of nodes, or a dict of nodes
    place: Place
    text: str | None = None  # a scalar as it was typed, for a command's words

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value

    def items(self) -> list["Node"]:
        """A list's nodes; anything else counts as a list of one."""
        return self.value if isinstance(self.value, list) else [self]


def wrap(value: Any, place: Place) -> Node:
    """Turn plain Python values into nodes."""
    if isinstance(value, dict):
        return Node({str(key): wrap(item, place) for key, item in value.items()}, place)
    if isinstance(value, list | tuple):
        return Node([wrap(item, place) for item in value], place)
    return Node(str(value) if isinstance(value, Path) else value, place)


def read_file(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + len(codecs.BOM_UTF32))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path.name} is larger than {MAX_BYTES // 1024} KiB, the limit for a config")
    with as_text(io.BufferedReader(io.BytesIO(raw)), path.name) as text:
        return _Reader(path.name, path.resolve().parent, numbered=True).read(text.read())


def read_argument(argument: str, text: str, key: str = "") -> Node:
    """Read `text`, the part of a command-line argument that is the value of `key`."""
    return _Reader(f'argument "{argument}"', Path.cwd(), numbered=False).read(text, key)


class _Reader:
    """Builds nodes from parser events. PyYAML's own loader hides repeated keys, and reads 1e-4 as text."""

    def __init__(self, name: str, folder: Path, *, numbered: bool) -> None:
        self.name, self.folder, self.numbered = name, folder, numbered
        self.anchors: dict[str, tuple[Node, int]] = {}
        self.count = 0

    def read(self, text: str, key: str = "") -> Node:
        try:
            self.events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
            starts = (event for event in self.events if isinstance(event, yaml.DocumentStartEvent))
            roots = [self._node(next(self.events), 0, key) for _ in starts]
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line if error.problem_mark else 0
            near = "".join(text.split("\n")[max(0, line - 1) : line + 1])
            hint = next((f"; {advice}" for sign, advice in _USUAL_CAUSES.items() if sign in near), "")
            raise self._place(line).error(f"not valid YAML: {error.problem}{hint}") from error
        except yaml.YAMLError as error:
            raise InputError(f"{self.name}: not valid YAML: {str(error).splitlines()[0]}") from error
        roots = [root for root in roots if root.value is not None]
        if len(roots) > 1:
            raise roots[1].place.error("a config is one YAML document, and a second starts here")
        return roots[0] if roots else Node(None, self._place(0))

    def _place(self, line: int) -> Place:
        return Place(f"{self.name}, line {line + 1}" if self.numbered else self.name, self.folder)

    def _line_of(self, event: Any) -> Place:
        return self._place(event.start_mark.line)

    def _node(self, event: Any, depth: int, key: str) -> Node:
        """Read the value that begins with `event`. `key` is its dotted key, counted from the file or the part."""
        place, before = self._line_of(event), self.count
        if depth > MAX_DEPTH:
            raise place.error(f"nested deeper than {MAX_DEPTH} levels")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise place.error(f"the alias *{event.anchor} names no finished anchor")
            node, size = self.anchors[event.anchor]
            self._count(size, place)
            if depth + _depth(node) > MAX_DEPTH:
                raise place.error(f"nested deeper than {MAX_DEPTH} levels")
            return node
        if event.tag:
            raise place.error(f"YAML tags such as {event.tag} are not read")
        self._count(1, place)
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.style or (event.value and _PASSED_ON.fullmatch(key))
            node = Node(event.value if is_text else _scalar(event.value, place), place, event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(self._sequence(depth, key), place)
        else:
            node = Node(self._mapping(depth, key), place)
        if event.anchor:
            self.anchors[event.anchor] = (node, self.count - before)
        return node

    def _count(self, nodes: int, place: Place) -> None:
        self.count += nodes
        if self.count > MAX_NODES:
            raise place.error(f"more than {MAX_NODES:,} values, counting each use of an alias")

    def _sequence(self, depth: int, key: str) -> list[Node]:
        nodes = []
        while not isinstance(event := next(self.events), yaml.SequenceEndEvent):
            nodes.append(self._node(event, depth + 1, key))
            # `1,024` in a list would pass as the two numbers 1 and 24.
            is_an_integer = type(nodes[-1].value) is int
            if is_an_integer and isinstance(event, yaml.ScalarEvent) and _THOUSANDS.fullmatch(event.value):
                raise nodes[-1].place.error(f'",{event.value}" looks like a thousands separator; write it without')
        return nodes

    def _mapping(self, depth: int, key: str) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            place = self._line_of(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise place.error("a key must be plain text")
            inner = key if event.value == "<<" else f"{key}.{event.value}".removeprefix(".")
            node = self._node(next(self.events), depth + 1, "" if key == "parts" else inner)
            if event.value in own:
                raise place.error(f'"{event.value}" is set twice, first at {own[event.value].place.label}. Keep one')
            if event.value != "<<":
                own[event.value] = Node(node.value, place, node.text)
            elif all(isinstance(item.value, dict) for item in node.items()):
                merged = {key: value for item in reversed(node.items()) for key, value in item.value.items()} | merged
            else:
                raise place.error("<< merges mappings only")
        return merged | own


def _depth(node: Node) -> int:
    children = node.value.values() if isinstance(node.value, dict) else node.value
    return 1 + max(map(_depth, children), default=0) if isinstance(node.value, dict | list) else 0


def _scalar(text: str, place: Place) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        if len(text) > 30:
            raise place.error("this number is too large")
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text
