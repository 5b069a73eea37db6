"""Expands a config's sweep into cells, each with its group and its baseline."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

from attnbench.attention.catalog import AS_IS, BEST, Option, checked_options, unknown_backend
from attnbench.config.document import Node, Place, wrap
from attnbench.config.entries import Entries, dotted, flatten, leaves, nest, overlap, overlay, split
from attnbench.config.errors import place_of, validate
from attnbench.config.identity import cell_id, group_id, idle_keys, settings_in_id
from attnbench.config.overrides import Layer
from attnbench.config.roles import is_a_change, keys_that_set_apart
from attnbench.config.schema import CellConfig, RunSettings
from attnbench.config.secrets import stored_form, unfilled
from attnbench.errors import InputError
from attnbench.settings import Key, did_you_mean, within

MAX_CELLS = 2000
_ATTENTION = ("attention",)

Point = dict[Key, Node]  # one value for each swept key


@dataclass(frozen=True)
class PlannedCell:
    id: str
    group: str
    baseline: str  # the id that its baseline has, or would have
    config: CellConfig
    part: str | None = None
    by_default: bool = False  # the user named no backend, so this cell is dropped if its backend cannot run
    search_is_due: bool = False  # the user named no change, so the run looks for some, starting from this `as_is` row


@dataclass(frozen=True)
class Machine:
    """The facts about the machine that expanding a config depends on."""

    device: str  # cpu or cuda
    precision: str
    backends: Sequence[str]
    all_backends_known: bool = True  # False until the plugins have been run
    options: Mapping[str, Mapping[str, Option]] | None = None  # those of each backend; None until it is asked


class Expansion:
    def __init__(self, layer: Layer, machine: Machine, place: Place, folder: Path) -> None:
        self.layer, self.machine, self.place, self.folder = layer, machine, place, folder
        own = {key: node for key, node in layer.settings.items() if key[0] not in RunSettings.model_fields}
        self.is_script = any(key[0] == "script" for key in (*own, *layer.axes))
        self.base = own if self.is_script else overlay({("precision",): Node(machine.precision, place)}, own)
        self.pinned = {key: node for key, node in layer.pinned.items() if key in own}
        self.axes = dict(layer.axes)
        self.unchanged = Node(AS_IS, place)  # as a point's `attention`, this very node drops every change
        named = (*own, *self.axes, *(split(name) for rule in layer.add or () for name in rule.value))
        self.searches = self.is_script and not any(is_a_change(key) and key[0] != "options" for key in named)
        self.axes |= self._with_all_backends()
        if self.is_script:
            self._add_as_is()

    def settings(self) -> list[tuple[Entries, CellConfig]]:
        """Give each point's settings twice: as they were written, and validated."""
        return [(entries, self._on_machine(entries)) for entries in map(self._entries, self.points)]

    def cells(self, part: str | None) -> Iterator[PlannedCell]:
        """Give a cell for each point. Several points can come to the same one."""
        baseline = self._baseline(self.points)
        for point in self.points:
            config = self._effective(point)
            compared = keys_that_set_apart(config, "compared rows")
            reference = cell_id(self._baseline_config(point, baseline, compared), self.folder)
            ids = cell_id(config, self.folder), group_id(config, self.folder), reference
            is_plain = config.attention == AS_IS
            yield PlannedCell(
                *ids, config, part, by_default=self.searches and not is_plain, search_is_due=self.searches and is_plain
            )

    def _named_backends(self) -> list[Node]:
        if self.searches:
            return [Node("all", self.place)]
        if mix := {key[1]: node for key, node in self.base.items() if key[0] == "attention" and len(key) == 2}:
            return self.axes.get(_ATTENTION) or [Node(mix, self.place)]
        return self.axes.get(_ATTENTION) or ([self.base[_ATTENTION]] if _ATTENTION in self.base else [])

    def _with_all_backends(self) -> dict[Key, list[Node]]:
        values = self._named_backends()
        if [str(node.value).lower() for node in values] != ["all"]:
            return {}
        return {_ATTENTION: [Node(name, values[0].place) for name in self.machine.backends]}

    def _add_as_is(self) -> None:
        """Put `as_is` first. It takes part in the other changes only where it is named, or no backend is."""
        named = self.axes.get(_ATTENTION) or self._named_backends()
        others = [node for node in named if node.value != AS_IS]
        is_named = not named or self.searches or len(others) < len(named)
        self.axes[_ATTENTION] = [Node(AS_IS, self.place) if is_named else self.unchanged, *others]
        self.pinned = {key: node for key, node in self.pinned.items() if not within(key, _ATTENTION)}

    @cached_property
    def points(self) -> list[Point]:
        grids = [self.axes]
        for rule in self.layer.add or ():
            named = {split(name): [node] for name, node in rule.value.items()}
            fixed = [leaf for key, (node,) in named.items() for leaf, _ in leaves(node, key)]
            grids.append({k: v for k, v in self.axes.items() if not any(overlap(k, leaf) for leaf in fixed)} | named)
        count = sum(math.prod(map(len, grid.values())) for grid in grids)
        if count > MAX_CELLS:
            place = next(iter(grids[-1].values()))[0].place
            raise place.error(
                f"the sweep has {count:,} cells, and the limit is {MAX_CELLS:,}. Split it into several runs"
            )
        for key, values in self.axes.items():
            seen: set[str] = set()
            for node in values:
                if (text := repr(node.plain())) in seen:
                    raise node.place.error(f"sweep.{dotted(key)}: {text} is listed twice")
                seen.add(text)
        points = [dict(zip(grid, values, strict=True)) for grid in grids for values in product(*grid.values())]
        return self._without_skipped([each for point in points for each in self._with_unchanged(point)])

    def _with_unchanged(self, point: Point) -> list[Point]:
        """Put the script as it is written before a row that may keep its attention and change something else."""
        return [point | {_ATTENTION: self.unchanged}, point] if self._is_as_is(point) else [point]

    def _is_as_is(self, point: Point) -> bool:
        return self.is_script and _ATTENTION in point and point[_ATTENTION].value == AS_IS

    def _without_skipped(self, points: list[Point]) -> list[Point]:
        if not self.layer.skip:
            return points
        cells = [self._values(self._entries(point)) for point in points]
        # A rule's values are validated against one point of each kind of model, since models take different keys.
        samples = list({repr(cell.get(("model", "name"))): p for p, cell in zip(points, cells, strict=True)}.values())
        skipped: set[int] = set()
        for rule in self.layer.skip:
            wanted = {key: self._spellings(key, node, samples) for key, node in flatten(rule).items()}
            hits = {n for n, cell in enumerate(cells) if all(cell.get(key, set()) & wanted[key] for key in wanted)}
            if not hits and not self.layer.changed_after_skip:
                first = {key: (node.items() or [node])[0] for key, node in flatten(rule).items()}
                self._validate(overlay(self._entries(points[0]), first))
                raise rule.place.error(f"sweep.skip: no cell has {str(rule.plain())[:200]}")
            skipped |= hits
        if len(skipped) == len(points):
            raise self.layer.skip[0].place.error("sweep.skip leaves no cell")
        return [point for number, point in enumerate(points) if number not in skipped]

    def _values(self, entries: Entries) -> dict[Key, set[str]]:
        """Give both spellings of each key's value: as it was written, and after validation."""
        values = {key: {repr(node.plain())} for key, node in entries.items()}
        with suppress(InputError):  # a cell may be skipped because it is invalid
            for key, node in leaves(wrap(self._validate(entries).model_dump(mode="json"), self.place)):
                values.setdefault(key, set()).add(repr(node.plain()))
        return values

    def _spellings(self, key: Key, node: Node, samples: list[Point]) -> set[str]:
        """Give the spellings of a value in `sweep.skip`. A list stands for itself and for each of its items."""
        found: set[str] = set()
        for choice, sample in product([node, *node.items()], samples):
            found |= self._values(overlay(self._entries(sample), {key: choice}))[key]
        return found

    def _has(self, point: Point, wanted: Entries) -> bool:
        """Whether the cell already has these values, however they are spelt."""
        entries = self._entries(point)
        try:
            return self._validate(overlay(entries, wanted)) == self._validate(entries)
        except InputError:
            return False

    def _entries(self, point: Point) -> Entries:
        entries = self.base
        for key, node in point.items():
            entries = overlay(entries, flatten(node, key))
        entries = overlay(entries, self.pinned)
        if point.get(_ATTENTION) is self.unchanged:
            return {key: node for key, node in entries.items() if key == _ATTENTION or not is_a_change(key)}
        if self._is_as_is(point) and len(self.axes[_ATTENTION]) > 1:
            return {key: node for key, node in entries.items() if key[0] != "options"}  # those are for the backends
        return entries

    def _validate(self, entries: Entries) -> CellConfig:
        return validate(CellConfig, entries, self.place)

    def _effective(self, point: Point) -> CellConfig:
        """Drop the keys that are meant for other cells, so that an eager cell is not run once per compile option."""
        entries = self._entries(point)
        idle = idle_keys(self._validate(entries))
        return self._validate({key: node for key, node in entries.items() if not any(within(key, i) for i in idle)})

    def _baseline(self, points: list[Point]) -> Entries:
        baseline = {}
        for key, node in self.layer.baseline.items():
            if any(self._has(point, {key: node}) for point in points):
                baseline[key] = node
            elif not any(overlap(key, changed) for changed in self.layer.changed_after_baseline):
                self._validate(overlay(self._entries(points[0]), {key: node}))
                raise node.place.error(f"baseline: no cell has {dotted(key)}: {node.plain()}. Add it to the sweep")
        return baseline

    def _baseline_config(self, point: Point, baseline: Entries, compared: list[Key]) -> CellConfig:
        """Give the compared keys the values in `baseline`, or else their first. Other keys keep the point's."""
        reference = {key: node for key, node in point.items() if not any(within(key, each) for each in compared)}
        for key, values in self.axes.items():
            if any(within(key, each) for each in compared):
                reference[key] = next(node for node in values if node is not self.unchanged)
        if self.is_script and not any(map(is_a_change, baseline)):
            reference[_ATTENTION] = self.unchanged
        reference = {key: node for key, node in reference.items() if not any(overlap(key, k) for k in baseline)}
        return self._effective(reference | baseline)

    def _on_machine(self, entries: Entries) -> CellConfig:
        config = self._validate(entries)

        def refuse(key: str, message: str) -> InputError:
            return place_of(split(key), entries, self.place).error(f"{key}: {message}")

        if config.attention == AS_IS and not (config.is_intercepted or config.script):
            raise refuse("attention", f"{AS_IS} is for a script, a transformers model or your own. Name a backend")
        if config.attention in (AS_IS, BEST):
            for name in config.options:
                raise refuse(f"options.{name}", f"{config.attention} is no backend, and has no options")
        elif self.machine.all_backends_known:
            for name in config.backend_names:
                if name not in self.machine.backends:
                    raise refuse("attention", unknown_backend(name, self.machine.backends))
        if (options := self.machine.options) and all(name in options for name in config.backend_names):
            known = {key: option for name in config.backend_names for key, option in options[name].items()}
            for name, value in config.options.items():
                try:
                    checked_options(config.attention_name, known, {name: value})
                except ValueError as error:
                    hint = "" if name in known else ". To give it to one backend of a sweep, use `sweep.add`"
                    raise refuse(f"options.{name}", f"{error}{hint}") from None
        if self.machine.device == "cpu" and config.data.batch_size == "max" and not config.memory_limit:
            raise refuse("data.batch_size", "on CPU, `max` needs a `memory_limit`")
        if self.machine.device == "cpu" and config.train.tf32:
            raise refuse("train.tf32", "TF32 needs a GPU, and the run is on CPU")
        if "CUDA_VISIBLE_DEVICES" in config.env:
            raise refuse("env.CUDA_VISIBLE_DEVICES", "choose the GPU with `device: cuda:N`")
        return config

    def described(self) -> dict[str, Any]:
        """The config with all layers merged, as it could be written in one file."""
        layer = self.layer
        sweep: dict[str, Any] = {dotted(key): [node.plain() for node in values] for key, values in self.axes.items()}
        sweep |= {
            name: [r.plain() for r in rules] for name, rules in (("add", layer.add), ("skip", layer.skip)) if rules
        }
        baseline = {dotted(key): node.plain() for key, node in layer.baseline.items()}
        return nest(layer.settings) | {name: part for name, part in (("sweep", sweep), ("baseline", baseline)) if part}


_PART = ("part",)


def chosen_parts(layers: dict[str | None, Layer]) -> dict[str | None, Layer]:
    """Keep the parts that the key `part` names, or all if it is not set."""
    first = next(iter(layers.values()))
    named = first.axes.get(_PART) or (first.settings[_PART].items() if _PART in first.settings else [])
    for node in named:
        if None in layers:
            raise node.place.error("part: this config has no `parts`")
        if str(node.value) not in layers:
            raise node.place.error(
                f'part: there is no "{node.value}". {did_you_mean(str(node.value), map(str, layers))}'
            )
    wanted = [str(node.value) for node in named]
    return {name: _without_part(layer) for name, layer in layers.items() if name in wanted or not wanted}


def _without_part(layer: Layer) -> Layer:
    settings = {key: node for key, node in layer.settings.items() if key != _PART}
    return replace(layer, settings=settings, axes={key: nodes for key, nodes in layer.axes.items() if key != _PART})


def cells_of_parts(expansions: dict[str | None, Expansion]) -> list[PlannedCell]:
    """List the cells of all parts. A cell that two parts share belongs to the first."""
    count = 0
    for expansion in expansions.values():
        if (count := count + len(expansion.points)) > MAX_CELLS:
            raise expansion.place.error(f"the parts have more than {MAX_CELLS:,} cells, the limit for a run")
    settings = [each for expansion in expansions.values() for each in expansion.settings()]
    _refuse_idle_keys(settings)
    cells: dict[str, PlannedCell] = {}
    for name, expansion in expansions.items():
        for cell in expansion.cells(name):
            first, folder = cells.setdefault(cell.id, cell), expansion.folder
            # An id leaves the secrets out.
            if first is not cell and settings_in_id(first.config, folder) != settings_in_id(cell.config, folder):
                secrets = ", ".join(unfilled(stored_form(cell.config)))
                raise expansion.place.error(
                    f"two cells differ only in a secret ({secrets}). Secrets are not stored, so their rows could not "
                    "be told apart. Give each a run of its own"
                )
    return list(cells.values())


def _refuse_idle_keys(settings: list[tuple[Entries, CellConfig]]) -> None:
    used: set[Key] = set()
    unused: dict[Key, tuple[Node, str]] = {}
    for entries, config in settings:
        idle, changed = idle_keys(config), config.model_dump(exclude_defaults=True)
        for key, node in entries.items():
            if not (why := next((why for each, why in idle.items() if within(key, each)), None)):
                used.add(key)
            elif key[1] in changed.get(key[0], {}):
                unused[key] = (node, why)
    for key, (node, why) in unused.items():
        if key not in used:
            raise node.place.error(f"{dotted(key)} would have no effect: {why}. Remove it, or set it to its default")


def described(expansions: dict[str | None, Expansion]) -> dict[str, Any]:
    if None in expansions:
        return expansions[None].described()
    return {"parts": {name: expansion.described() for name, expansion in expansions.items()}}


def as_is_rows(cells: list[PlannedCell], folder: Path) -> list[PlannedCell]:
    """Give the `as_is` rows that these cells lack, for a model whose attention cannot be swapped."""
    rows = {}
    for cell in cells:
        config = cell.config.model_copy(update={"attention": AS_IS, "options": {}})
        own = cell_id(config, folder)
        rows[own] = replace(cell, id=own, config=config, by_default=True)
    first = next(iter(rows))
    return [replace(row, baseline=first) for row in rows.values() if row.id not in {cell.id for cell in cells}]
