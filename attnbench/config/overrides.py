"""A config in layers: the files that it extends, the file, its `on_cpu` section, and the command line."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path

from attnbench.config.document import Node, Place, read_argument, read_file
from attnbench.config.entries import Entries, dotted, flatten, leaves, overlap, overlay, split
from attnbench.config.schema import RunSettings
from attnbench.errors import InputError
from attnbench.settings import Key, did_you_mean, within

SHIPPED = Path(__file__).parent.parent / "configs"
_MAX_EXTENDS = 8
_MAX_PARTS = 16
_TAKE_LISTS = {("data", "lengths"), *product(("model", "op"), ("grid", "kernel_size", "dilation", "stride", "tubelet"))}


@dataclass(frozen=True)
class Layer:
    settings: Entries = field(default_factory=dict)
    axes: dict[Key, list[Node]] = field(default_factory=dict)
    baseline: Entries = field(default_factory=dict)
    add: list[Node] | None = None
    skip: list[Node] | None = None
    pinned: Entries = field(default_factory=dict)  # settings that beat even a sweep's values
    only_on_cpu: bool = False
    # What later layers changed, so that `baseline` and `skip` may find no cell without being in error.
    changed_after_baseline: frozenset[Key] = frozenset()
    changed_after_skip: frozenset[Key] = frozenset()

    def under(self, above: "Layer") -> "Layer":
        touched = {*above.settings, *above.axes}
        axes = {}
        for key, values in self.axes.items():
            if key in above.axes:
                axes[key] = above.axes[key]
            elif not any(overlap(_main_key(key, values), new) for new in touched):
                axes[key] = values
        still_pinned = {k: node for k, node in self.pinned.items() if not any(overlap(k, new) for new in touched)}
        dropped = {key for rule in self.add or () for key in flatten(rule)} if above.add is not None else set()
        changed = self.changed_after_baseline | touched | dropped
        return Layer(
            settings=overlay(self.settings, above.settings),
            axes=axes | above.axes,
            baseline=overlay(self.baseline, above.baseline),
            add=self.add if above.add is None else above.add,
            skip=self.skip if above.skip is None else above.skip,
            pinned=still_pinned | above.pinned,
            changed_after_baseline=frozenset(
                key for key in changed if not any(overlap(key, b) for b in above.baseline)
            ),
            changed_after_skip=self.changed_after_skip | touched if above.skip is None else frozenset(),
        )


def _main_key(key: Key, values: list[Node]) -> Key:
    """Give `compile.mode` for a sweep over `compile`, so that fixing `compile.fullgraph` does not drop that sweep."""
    return next(leaves(Node("", values[0].place), key))[0]


def find_config(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = {str(file.relative_to(SHIPPED).with_suffix("")): file for file in sorted(SHIPPED.rglob("*.yaml"))}
    if str(name) in shipped:
        return shipped[str(name)]
    raise InputError(f'"{name}" is no config file, and no shipped config. {did_you_mean(path.stem, shipped)}')


def read_stacks(root: Node, depth: int = 0) -> dict[str | None, list[Layer]]:
    """Give each part's layers by its name, the lowest first. A config without parts has the one name None."""
    if not isinstance(root.value, dict):
        raise root.place.error("a config holds keys and values; start with `model: gpt2`")
    sections = dict(root.value)
    below: dict[str | None, list[Layer]] = {None: []}
    if parent := sections.pop("extends", None):
        if depth == _MAX_EXTENDS:
            raise parent.place.error(f"extends: more than {_MAX_EXTENDS} files deep, or in a circle")
        beside = parent.place.folder / str(parent.value)
        try:
            path = beside if beside.is_file() else find_config(str(parent.value))
        except InputError as error:
            raise parent.place.error(f"extends: {error}") from None
        below = read_stacks(read_file(path), depth + 1)
    parts = sections.pop("parts", None)
    own = _with_cpu_section(sections, root.place)
    if parts is None:
        return {name: stack + own for name, stack in below.items()}
    if None not in below:
        raise parts.place.error("parts: the config that this one extends has parts already")
    if not 1 <= len(named := _mapping(parts, "parts")) <= _MAX_PARTS:
        raise parts.place.error(f"parts: expected 1 to {_MAX_PARTS} names, each with its keys")
    stacks: dict[str | None, list[Layer]] = {}
    for name, part in named.items():
        sections = _mapping(part, f"parts.{name}")
        for key, node in sections.items():
            if key in ("extends", "parts", "part"):
                raise node.place.error(f"{key} belongs at the top of the file, not in a part")
        layers = own + _with_cpu_section(sections, part.place)
        stacks[name] = below[None] + sorted(layers, key=lambda layer: layer.only_on_cpu)  # `on_cpu` beats a part's keys
    return stacks


def _with_cpu_section(sections: dict[str, Node], place: Place) -> list[Layer]:
    if not (on_cpu := sections.pop("on_cpu", None)):
        return [_layer(sections, place)]
    return [_layer(sections, place), replace(_layer(_mapping(on_cpu, "on_cpu"), on_cpu.place), only_on_cpu=True)]


def argument_layers(arguments: Sequence[str]) -> list[Layer]:
    layers = []
    seen: dict[Key, str] = {}
    for argument in arguments:
        name, equals, text = argument.partition("=")
        if not equals or not name or not text.strip():
            raise InputError(f'argument "{argument}": expected key=value, as in data.seq_len=2048')
        key = split(name)
        if key in seen:
            raise InputError(
                f'argument "{argument}": {name} is already set by "{seen[key]}". For several, write {name}=a,b'
            )
        seen[key] = argument
        values = read_argument(argument, f"[{text}]", dotted(key))
        several = len(values.value) > 1 or (key == ("attention",) and values.plain() == ["all"])
        if not values.value:
            raise values.place.error("the value is empty")
        if several and key[0] not in ("sweep", "plugins") and key != ("script", "may_write"):
            name = f"sweep.{name}"
        layer = _layer({name: values if several else values.value[0]}, values.place)
        layers.append(replace(layer, pinned=layer.settings))
    return layers


def _mapping(node: Node, name: str) -> dict[str, Node]:
    if node.value is not None and not isinstance(node.value, dict):
        raise node.place.error(f"{name}: expected keys and values")
    return dict(node.value or {})


def _layer(sections: dict[str, Node], place: Place) -> Layer:
    special: dict[str, dict[str, Node]] = {"sweep": {}, "baseline": {}}
    plain = {}
    for name, node in sections.items():
        head, _, rest = name.partition(".")
        if head not in special:
            plain[name] = node
            continue
        for key, child in ({rest: node} if rest else _mapping(node, head)).items():
            if key in special[head]:
                raise child.place.error(f'"{head}.{key}" is set twice. Keep one')
            special[head][key] = child
    sweep = special["sweep"]
    add, skip = (_rules(sweep.pop(name, None), name) for name in ("add", "skip"))
    return Layer(flatten(Node(plain, place)), _axes(sweep), flatten(Node(special["baseline"], place)), add, skip)


def _rules(node: Node | None, name: str) -> list[Node] | None:
    if node is None:
        return None
    for rule in node.items():
        if not _mapping(rule, f"sweep.{name}"):
            raise rule.place.error(f"sweep.{name}: an entry must name at least one key")
    return node.items()


def _axes(sweep: dict[str, Node], parent: Key = ()) -> dict[Key, list[Node]]:
    axes: dict[Key, list[Node]] = {}
    for name, node in sweep.items():
        key = split(name, parent)
        found = _axes(node.value, key) if isinstance(node.value, dict) else {key: node.items()}
        if node.value in (None, []):
            raise node.place.error(f"sweep.{dotted(key)}: needs at least one value")
        if key in _TAKE_LISTS and isinstance(node.value, list) and all(type(item.value) is int for item in node.value):
            raise node.place.error(
                f"{dotted(key)} takes a list, so a sweep over it is a list of lists. "
                f"For this one value, write {dotted(key)}={str(node.plain()).replace(' ', '')}, outside `sweep`"
            )
        if any(within(key, (fixed,)) for fixed in RunSettings.model_fields):
            raise node.place.error(f"{dotted(key)} holds for the whole run, and cannot be swept")
        if twice := found.keys() & axes.keys():
            raise node.place.error(f'"sweep.{dotted(twice.pop())}" is set twice. Keep one')
        axes |= found
    return axes
