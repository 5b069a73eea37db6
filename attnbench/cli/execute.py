"""`attnbench exec`: this process becomes the script's, so that its input, output, signals and exit status stay."""

import json
import os
import shlex
import signal
import sys
from importlib.metadata import entry_points
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NoReturn

from pydantic import TypeAdapter, ValidationError

from attnbench.attention.catalog import AS_IS, BEST, BUILT_IN, ENTRY_POINT_GROUP, unknown_backend
from attnbench.changes import Changes, arguments_for
from attnbench.command_line import require_startable, script_name
from attnbench.config import roles
from attnbench.config.document import Place, read_argument, wrap
from attnbench.config.entries import dotted, flatten, overlay
from attnbench.config.errors import validate
from attnbench.config.identity import idle_keys
from attnbench.config.overrides import argument_layers
from attnbench.config.schema import BackendChoice, CellConfig, CompileSettings
from attnbench.config.secrets import require_filled_in, unfilled
from attnbench.errors import InputError
from attnbench.redaction import remember, secrets_in, stands_for
from attnbench.report.labels import printable
from attnbench.results import store
from attnbench.results.ranking import partition, standings, standings_of
from attnbench.results.record import Cell, Results
from attnbench.runner.scripts_code import entry_for, hand_to_inductor
from attnbench.script.escapes import end_this_process_if_it_escapes
from attnbench.script.names import ORDERS
from attnbench.settings import keys_given, picked, within

_ANY_SCRIPT = {"command": ["script"], "directory": "."}  # a row's changes do not depend on the command
_KEYS = "attention, options, compile, precision, train.tf32 and train.fused_optimizer"


def execute(choice: str, arguments: list[str], plugins: list[str], command: list[str]) -> NoReturn:
    if not command:
        raise InputError("give the script's command after --, as in: attnbench exec flash_attn -- python train.py")
    remember([*secrets_in(command, {}), *secrets_in(arguments, {})])
    require_filled_in(command)
    named, row, entry = _changes_in(arguments), None, None
    config = named.model_copy(update={"attention": _choice_in(choice)})
    known = [AS_IS, *BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names]
    if config.attention_name not in known and (Path(choice).exists() or os.sep in choice):
        results = store.load(choice)
        if latest := _latest_namesake(Path(choice)):
            _say(f"{latest} is another run, made after {choice}.")
        row = _winner(results, command, choice, named)
        config, entry = _with_secrets(row.sized_config, choice), entry_for(row, results) if row.compile else None
        if row.config.script and script_name(row.config.script.command) != script_name(command):
            _say(f"{choice} ranked another script: {shlex.join(row.config.script.command)}")
        # Plugins are code, so they are only run where the winner may be theirs.
        if set(config.backend_names) - set(known):
            plugins = [*_plugins_of(results), *plugins]
        words = Changes(config, row.habits).words_beyond()
        _say(f"training {'with ' + ', '.join(words) if words else 'as it is'}, as {choice} recommends.")
    elif "attention" in named.model_fields_set:
        raise InputError(f"{choice} is the backend already, so leave out attention=")
    elif config.attention == BEST:
        raise InputError(
            "best is found by timing. Rank the script with attention=best, and name that run's folder here"
        )
    elif not plugins and (unknown := [name for name in config.backend_names if name not in known]):
        raise InputError(f"{unknown_backend(unknown[0], known)} For one of your own, add --plugin FILE.")
    if config.attention == AS_IS and config.options:
        raise InputError(f"{AS_IS} is no backend, and has no options")
    if config.attention == AS_IS and plugins:
        _say(f"{AS_IS} uses no backend, so no plugin is loaded.")
        plugins = []
    env = config.env
    require_startable(command, str(Path.cwd()), env)
    if not roles.is_unchanged(config):
        changes = {"script": _ANY_SCRIPT} | roles.settings_of_changes(config)
        orders: dict[str, Any] = {"task": "exec", "config": changes, "plugins": list(dict.fromkeys(plugins))}
        orders["writes_out"] = bool(row.written_out) if row else None
        orders["changing_sizes"] = row.habits.changing_sizes if row and row.habits else []
        env = env | {ORDERS: json.dumps(orders)}
        if entry:
            _start_warm(entry, os.environ | env)
        end_this_process_if_it_escapes()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    sys.stderr.flush()
    os.execvpe(command[0], command, os.environ | env)


def _changes_in(arguments: list[str]) -> CellConfig:
    """Read `key=value`s as a run does."""
    place = Place("the command", Path.cwd())
    entries = flatten(wrap({"script": _ANY_SCRIPT}, place))
    for argument, layer in zip(arguments, argument_layers(arguments), strict=True):
        if not layer.settings or not all(map(roles.is_a_change, layer.settings)):
            raise InputError(f'argument "{argument}": exec takes one value each for {_KEYS}')
        entries = overlay(entries, layer.settings)
    config = validate(CellConfig, entries, place)
    for key, why in idle_keys(config).items():
        if any(within(given, key) for given in entries):
            raise InputError(f"{dotted(key)} would have no effect: {why}")
    return config


def _start_warm(entry: Path, environment: dict[str, str]) -> None:
    try:
        hand_to_inductor(entry, environment)
    except (OSError, KeyError) as error:  # the second is a user without a name, as in some containers
        _say(f"the script compiles anew, since the ranking's code cannot be put into Inductor's cache: {error}")


def _say(text: str) -> None:
    print(printable(f"attnbench exec: {text}"), file=sys.stderr)


def _latest_namesake(folder: Path) -> Path | None:
    """Find a later run of the same name. Such runs get the folders NAME-2, NAME-3 and so on."""
    numbered = (folder.parent / f"{folder.name}-{number}" for number in count(2))
    latest = max([folder, *takewhile(Path.is_dir, numbered)], key=os.path.getmtime)
    return None if latest == folder else latest


def _choice_in(text: str) -> str | dict[str, str]:
    """Read a backend's name, or a mix as a config writes it."""
    try:
        return TypeAdapter(BackendChoice).validate_python(read_argument(text, text).plain() if "{" in text else text)
    except ValidationError as error:
        raise InputError(f"{text}: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None


def _winner(results: Results, command: list[str], folder: str, named: CellConfig | None = None) -> Cell:
    winners = [standing.recommended for standing in standings_of(results).values()]
    if results.kind != "run" or not winners:
        raise InputError(f"{folder} recommends nothing, since it ranks no measured row. Name a backend instead")
    same = [cell for cell in winners if _is_of(cell.config, command)]
    if named and named.model_fields_set != {"script"}:
        groups = partition(results.cells, lambda cell: cell.group)
        same = [_best_with(named, groups[cell.group], results, folder) for cell in same or winners]
    choices = {json.dumps([roles.settings_of_changes(x.sized_config), x.config.env]): x for x in same or winners}
    if len(choices) > 1:
        names = ", ".join(cell.config.attention_name for cell in choices.values())
        raise InputError(
            f"{folder} has several rankings, with the winners {names}, and none of `{shlex.join(command)}`. "
            "Name a backend instead"
        )
    return next(iter(choices.values()))


def _best_with(named: CellConfig, group: list[Cell], results: Results, folder: str) -> Cell:
    """Precision is lowered only in the way that is named."""
    keys = [key for key in keys_given(named) if key[0] != "script"]
    may_be_lower = any(key in (("precision",), ("train", "tf32")) for key in keys)
    wanted = picked(named.model_dump(mode="json"), keys)
    rows = [
        x for x in group if picked(_settings_in_effect(x), keys) == wanted and (may_be_lower or not x.lowers_precision)
    ]
    sound = [row for row in rows if row.status == "ok"]
    if sound:
        return next(iter(standings(sound, results.measure.trials, results.method).values())).recommended
    which = " ".join(arguments_for(wanted))
    if rows:
        raise InputError(f"in {folder}, the row with {which} is {rows[0].status}: {rows[0].reason}")
    raise InputError(f"{folder} has no row with {which}. Rank that first: attnbench run {which} -- ...")


def _settings_in_effect(cell: Cell) -> dict[str, Any]:
    """Those that the row does not set are the script's own."""
    config, script = cell.sized_config, cell.habits
    settings = config.model_dump(mode="json")
    if not script:
        return settings
    compiling = config.compile if "compile" in settings else CompileSettings(mode=script.compile)
    train = {"tf32": script.tf32, "fused_optimizer": bool(script.fused_optimizer)} | settings.get("train", {})
    return {"precision": script.precision} | settings | {"compile": compiling.model_dump(mode="json"), "train": train}


def _is_of(config: CellConfig, command: list[str]) -> bool:
    """Say whether the cell ran this command, with these secrets or with others."""
    words = config.script.filled(config.vars) if config.script else []
    return len(words) == len(command) and all(map(stands_for, words, command))


def _with_secrets(config: CellConfig, folder: str) -> CellConfig:
    """Take from the environment those variables of the winner's `env` that were stored without their secrets."""
    names = [name for name, value in config.env.items() if unfilled(value)]
    if missing := [name for name in names if not os.environ.get(name) or unfilled(os.environ[name])]:
        raise InputError(
            f"{folder} was ranked with a secret in {', '.join(missing)}, and no secret is stored. "
            f"Set it first, as in: export {missing[0]}=..."
        )
    if lost := [name for name, value in config.options.items() if unfilled(value)]:
        raise InputError(f"{folder} was ranked with a secret in options.{lost[0]}, and no secret is stored")
    return config.model_copy(update={"env": config.env | {name: os.environ[name] for name in names}})


def _plugins_of(results: Results) -> list[str]:
    config = next(iter(results.config.get("parts", {"": results.config}).values()))
    return list(config.get("plugins", ()))
