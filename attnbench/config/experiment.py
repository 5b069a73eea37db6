"""Reads a config with its overrides, and expands it into cells once the machine is known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from attnbench.attention.catalog import BUILT_IN, ENTRY_POINT_GROUP, RESERVED
from attnbench.command_line import require_startable, script_name
from attnbench.config.document import Place, read_file, wrap
from attnbench.config.entries import Entries, dotted, split
from attnbench.config.errors import place_of, validate
from attnbench.config.expand import Expansion, Machine, PlannedCell, cells_of_parts, chosen_parts, described
from attnbench.config.overrides import SHIPPED, Layer, argument_layers, find_config, read_stacks
from attnbench.config.schema import RunSettings
from attnbench.config.secrets import require_filled_in, secret_vars, secrets_of
from attnbench.errors import InputError
from attnbench.redaction import remember, secrets_in, secrets_in_tree


@dataclass(frozen=True)
class RunPlan:
    settings: RunSettings
    cells: list[PlannedCell]
    config: dict[str, Any]
    scaled_down: bool  # by the config's `on_cpu` section


class Experiment:
    def __init__(
        self, source: str | Path | Mapping[str, Any] | None, overrides: Sequence[str] = (), command: Sequence[str] = ()
    ) -> None:
        """Give a config as `source`, a script as `command`, or both. Errors that need no torch are raised here."""
        given = dict(word.removeprefix("vars.").partition("=")[::2] for word in overrides if word.startswith("vars."))
        remember([*secrets_in(overrides, {}), *secrets_in(command, {}), *secret_vars(command, given).values()])
        if source is None:
            self.name, root = script_name(command), wrap({}, Place("the command", Path.cwd()))
        elif isinstance(source, Mapping):
            self.name, root = "run", wrap(dict(source), Place("the config", Path.cwd()))
        else:
            path = find_config(source)
            self.name, root = path.stem, read_file(path)
        remember(secrets_in_tree(root.plain()))
        self.source, self.overrides, self.command = source, list(overrides), list(command)
        self.place = root.place
        self.folder = Path.cwd() if root.place.folder.is_relative_to(SHIPPED.resolve()) else root.place.folder
        stacks, arguments = read_stacks(root), argument_layers(overrides)
        if command:
            words: Entries = {("script", "command"): wrap(self.command, Place("the command", Path.cwd()))}
            arguments.append(Layer(words, pinned=words))
        on_gpu = {name: [layer for layer in stack if not layer.only_on_cpu] for name, stack in stacks.items()}
        self._layers = {
            device: chosen_parts({name: reduce(Layer.under, stack + arguments) for name, stack in own.items()})
            for device, own in (("cuda", on_gpu), ("cpu", stacks))
        }
        self._has_cpu_section = on_gpu != stacks
        self.settings = self._settings("cuda")
        self._check_early()
        names = {name for cell in self.early_cells for name in cell.config.backend_names}
        for entry in entry_points(group=ENTRY_POINT_GROUP):
            if entry.name in names & RESERVED:  # the package's backend would never be loaded
                raise InputError(f'{entry.value} has a backend "{entry.name}", as attnbench does. Rename that plugin')
        for config in (cell.config for cell in self.early_cells):
            remember(secrets_of(config))
            require_filled_in(config.model_dump(mode="json"))
            if config.script:
                require_startable(config.script.filled(config.vars), config.script.directory, config.env)

    def plan(self, machine: Machine) -> RunPlan:
        parts = self._layers[machine.device]
        expansions = {name: Expansion(layer, machine, self.place, self.folder) for name, layer in parts.items()}
        scaled_down = machine.device == "cpu" and self._has_cpu_section
        try:
            cells = cells_of_parts(expansions)
        except InputError as error:
            if scaled_down:
                raise InputError(f"{error} (on CPU, the config's `on_cpu` section applies)") from None
            raise
        return RunPlan(self._settings(machine.device), cells, described(expansions), scaled_down)

    def located(self, error: InputError) -> InputError:
        """Add the line that sets the key which an error blames."""
        if error.key is None:
            return error
        entries: Entries = {}
        for layer in self._layers["cuda"].values():
            entries |= layer.settings | {key: values[0] for key, values in layer.axes.items()}
        return place_of(split(error.key), entries, self.place).error(str(error))

    def _settings(self, device: str) -> RunSettings:
        first, *others = (
            {key: node for key, node in layer.settings.items() if key[0] in RunSettings.model_fields}
            for layer in self._layers[device].values()
        )
        for other in others:
            for key, node in (first | other).items():
                if first.get(key) is not other.get(key):
                    raise node.place.error(f"{dotted(key)} holds for the whole run, so it belongs outside `parts`")
        return validate(RunSettings, first, self.place)

    def _check_early(self) -> None:
        """Expand the config for a likely machine, so that most errors come before torch has loaded."""
        if self._settings("cpu").model_dump(exclude={"measure"}) != self.settings.model_dump(exclude={"measure"}):
            raise self.place.error("on_cpu cannot change `device` or `plugins`")
        backends = [*BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names]
        errors = []
        for device, precision in (("cuda", "bf16-mixed"), ("cpu", "32-true")):
            if self.settings.device.startswith((device, "auto")):
                try:
                    machine = Machine(device, precision, backends, all_backends_known=not self.settings.plugins)
                    self.early_cells = self.plan(machine).cells
                    return
                except InputError as error:
                    errors.append(error)
        raise errors[0]
