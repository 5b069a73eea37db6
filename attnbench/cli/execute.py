"""`attnbench exec`: this process becomes the script's, so that its input, output, signals and exit status stay."""

import json
import os
import shlex
import signal
import sys
from importlib.metadata import entry_points
from itertools import count, takewhile
from pathlib import Path
from typing import NoReturn

from pydantic import TypeAdapter, ValidationError

from attnbench.attention.catalog import AS_IS, BEST, BUILT_IN, ENTRY_POINT_GROUP, unknown_backend
from attnbench.command_line import require_startable
from attnbench.config import roles
from attnbench.config.document import read_argument
from attnbench.config.schema import BackendChoice, CellConfig
from attnbench.config.secrets import require_filled_in, unfilled
from attnbench.errors import InputError
from attnbench.redaction import remember, secrets_in, stands_for
from attnbench.report.labels import printable
from attnbench.results import store
from attnbench.results.ranking import standings_of
from attnbench.results.record import Cell, Results
from attnbench.script.escapes import end_this_process_if_it_escapes
from attnbench.script.names import ORDERS

_ANY_SCRIPT = {"command": ["script"], "directory": "."}  # a row's changes do not depend on the command


def execute(choice: str, plugins: list[str], command: list[str]) -> NoReturn:
    if not command:
        raise InputError("give the script's command after --, as in: attnbench exec flash_attn -- python train.py")
    remember(secrets_in(command, {}))
    require_filled_in(command)
    config = CellConfig.model_validate({"script": _ANY_SCRIPT}).model_copy(update={"attention": _choice_in(choice)})
    known = [AS_IS, *BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names]
    if config.attention_name not in known and (Path(choice).exists() or os.sep in choice):
        results = store.load(choice)
        if latest := _latest_namesake(Path(choice)):
            _say(f"{latest} is another run, made after {choice}.")
        config = _with_secrets(_winner(results, command, choice).sized_config, choice)
        # Plugins are code, so they are only run where the winner may be theirs.
        if set(config.backend_names) - set(known):
            plugins = [*_plugins_of(results), *plugins]
        _say(f"training with {config.attention_name}, as {choice} recommends.")
    elif config.attention == BEST:
        raise InputError(
            "best is found by timing. Rank the script with attention=best, and name that run's folder here"
        )
    elif not plugins and (unknown := [name for name in config.backend_names if name not in known]):
        raise InputError(f"{unknown_backend(unknown[0], known)} For one of your own, add --plugin FILE.")
    if config.attention == AS_IS and plugins:
        _say(f"{AS_IS} uses no backend, so no plugin is loaded.")
    env = config.env
    require_startable(command, str(Path.cwd()), env)
    if not roles.is_unchanged(config):
        changes = {"script": _ANY_SCRIPT} | roles.settings_of_changes(config)
        orders = {"task": "exec", "config": changes, "plugins": list(dict.fromkeys(plugins))}
        env = env | {ORDERS: json.dumps(orders)}
        end_this_process_if_it_escapes()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    sys.stderr.flush()
    os.execvpe(command[0], command, os.environ | env)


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


def _winner(results: Results, command: list[str], folder: str) -> Cell:
    winners = [standing.recommended for standing in standings_of(results).values()]
    if results.kind != "run" or not winners:
        raise InputError(f"{folder} recommends nothing, since it ranks no measured row. Name a backend instead")
    same = [cell for cell in winners if _is_of(cell.config, command)]
    choices = {json.dumps([roles.settings_of_changes(x.sized_config), x.config.env]): x for x in same or winners}
    if len(choices) > 1:
        names = ", ".join(cell.config.attention_name for cell in choices.values())
        raise InputError(
            f"{folder} has several rankings, with the winners {names}, and none of `{shlex.join(command)}`. "
            "Name a backend instead"
        )
    return next(iter(choices.values()))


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
