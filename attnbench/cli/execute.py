"""`attnbench exec`: this process becomes the script's, so that its input, output, signals and exit status stay."""

import os
import shlex
import signal
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, NoReturn

from attnbench.attention.catalog import AS_IS, BUILT_IN, ENTRY_POINT_GROUP, YIELDS_TO_PLUGINS, unknown_backend
from attnbench.config.workloads import require_startable
from attnbench.errors import InputError
from attnbench.report.labels import printable
from attnbench.results import store
from attnbench.results.ranking import standings
from attnbench.results.record import Cell, Results
from attnbench.script.messages import environment_for


def execute(choice: str, plugins: list[str], command: list[str]) -> NoReturn:
    if not command:
        raise InputError("give the script's command after --, as in: attnbench exec flash_attn -- python train.py")
    name, env = choice.strip().lower().replace("-", "_"), {}
    options: dict[str, Any] = {}
    known = [AS_IS, *BUILT_IN, *entry_points(group=ENTRY_POINT_GROUP).names]
    if name not in known and (Path(choice).exists() or os.sep in choice):
        results = store.load(choice)
        config = _winner(results, command, choice).config
        name, options, env = config.attention, config.backend_options, config.env
        if name not in known or (name in YIELDS_TO_PLUGINS and name != AS_IS):  # plugins are code, so only if needed
            plugins = [*_plugins_of(results), *plugins]
        print(f"attnbench exec: training with {printable(name)}, as {printable(choice)} recommends.", file=sys.stderr)
    elif name not in known and not plugins:
        raise InputError(f"{unknown_backend(choice, known)} For one of your own, add --plugin FILE.")
    require_startable(command, str(Path.cwd()), env)
    if name != AS_IS or plugins:
        orders = {"task": "exec", "attention": name, "options": options, "plugins": list(dict.fromkeys(plugins))}
        env = environment_for(orders, env)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    sys.stderr.flush()
    os.execvpe(command[0], command, os.environ | env)


def _winner(results: Results, command: list[str], folder: str) -> Cell:
    winners = [standing.recommended for standing in standings(results.cells, results.measure.trials).values()]
    if results.kind != "run" or not winners:
        raise InputError(f"{folder} recommends nothing, since it ranks no measured row. Name a backend instead")
    same = [cell for cell in winners if cell.config.script and cell.config.script.filled(cell.config.vars) == command]
    choices = {cell.config.model_dump_json(include={"attention", "options", "env"}): cell for cell in same or winners}
    if len(choices) > 1:
        names = ", ".join(cell.config.attention for cell in choices.values())
        raise InputError(
            f"{folder} has several rankings, with the winners {names}, and none of `{shlex.join(command)}`. "
            "Name a backend instead"
        )
    return next(iter(choices.values()))


def _plugins_of(results: Results) -> list[str]:
    config = next(iter(results.config.get("parts", {"": results.config}).values()))
    return list(config.get("plugins", ()))
