"""A config as a flat table from key to node, which later layers overwrite key by key."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from attnbench.config.document import Node
from attnbench.settings import Key, split_function, within

Entries = dict[Key, Node]

MAX_KEYS = 300

# `compile: inductor` stands for `compile: {mode: inductor}`.
_SHORTHANDS = {"model": "name", "data": "name", "compile": "mode"}
# A name in these sections can contain dots.
_FREE_FORM = (("compile", "options"), ("env",))
_FUNCTION_KEYS = (("model", "name"), ("data", "name"), *product(("model", "op"), ("mask_mod", "score_mod")))
_PATHS = (("data", "path"), ("train", "resume"), ("script", "directory"))
_LISTS_OF_PATHS = (("plugins",), ("script", "may_write"))
_MAY_BE_MISSING = (("train", "resume"), ("script", "may_write"))  # a resumed fit no longer needs its first file
_MEANT_WHEN_EMPTY = (("op",), ("model", "lora"))
_RIVALS = ({("data", "batch_size"), ("data", "tokens_per_batch")},)


def dotted(key: Key) -> str:
    return ".".join(key)


def split(name: str, parent: Key = ()) -> Key:
    key = (*parent, *(part.strip() for part in name.split(".")))
    for prefix in _FREE_FORM:
        if key[: len(prefix)] == prefix and len(key) > len(prefix):
            return (*prefix, dotted(key[len(prefix) :]))
    return key


def leaves(node: Node, key: Key = ()) -> Iterator[tuple[Key, Node]]:
    if isinstance(node.value, dict) and (node.value or key not in _MEANT_WHEN_EMPTY):
        for name, child in node.value.items():
            yield from leaves(child, split(name, key))
    elif len(key) == 1 and key[0] in _SHORTHANDS:
        if node.value is not None:
            yield (*key, _SHORTHANDS[key[0]]), node
    else:
        yield key, node


def flatten(node: Node, key: Key = ()) -> Entries:
    entries: Entries = {}
    for leaf_key, leaf in leaves(node, key):
        if len(entries) == MAX_KEYS:
            raise leaf.place.error(f"more than {MAX_KEYS} keys, the limit for a config")
        if clash := next((other for other in entries if within(other, leaf_key) or within(leaf_key, other)), None):
            raise leaf.place.error(f'"{dotted(clash)}" is set twice, first at {entries[clash].place.label}. Keep one')
        entries[leaf_key] = leaf
    return entries


def overlap(a: Key, b: Key) -> bool:
    """Say whether setting one of these keys replaces the other."""
    return within(a, b) or within(b, a) or {a, b} in _RIVALS


def overlay(below: Entries, above: Entries) -> Entries:
    return {key: node for key, node in below.items() if not any(overlap(key, new) for new in above)} | above


def nest(entries: Entries) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, node in entries.items():
        branch = tree
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = _resolved(key, node)
    if command := entries.get(("script", "command")):
        tree["script"].setdefault("directory", str(command.place.folder))
    return tree


def _resolved(key: Key, node: Node) -> Any:
    """The plain value, with paths made absolute: a relative one starts at the file that names it."""
    name, strict = dotted(key), key not in _MAY_BE_MISSING
    if key in _LISTS_OF_PATHS:
        return [existing_path(item, name, strict) for item in node.items() if item.value is not None]
    if (key in _PATHS and node.value is not None) or (isinstance(node.value, str) and _is_here(key, node)):
        return existing_path(node, name, strict)
    if key in _FUNCTION_KEYS and (parts := split_function(node.value)):
        return f"{existing_path(Node(parts[0], node.place), name)}:{parts[1]}"
    if key == ("script", "command") and isinstance(node.value, list):
        return [_as_typed(item) for item in node.value]
    return _as_typed(node) if key[0] in ("vars", "env") else node.plain()


def _is_here(key: Key, node: Node) -> bool:
    """Say whether a value that could also be a name on the hub is a path."""
    if key == ("model", "id") or (key == ("data", "tokenizer") and node.value != "bytes"):
        return (node.place.folder / str(node.value)).is_dir()
    return key == ("train", "init") and (node.place.folder / str(node.value)).exists()


def _as_typed(node: Node) -> Any:
    """Give a word as text, also where it came from a YAML alias or as a Python value."""
    if isinstance(node.value, dict | list):
        return node.plain()
    return str(node.value) if node.text is None else node.text


def existing_path(node: Node, name: str, strict: bool = True) -> str:
    if isinstance(node.value, dict | list) or node.value == "":
        raise node.place.error(f"{name}: expected one path")
    path = node.place.folder / Path(str(node.value)).expanduser()
    try:
        return str(path.resolve(strict=strict))
    except (OSError, ValueError) as error:
        raise node.place.error(f"{name}: {path} does not exist, or cannot be reached") from error
