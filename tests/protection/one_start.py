"""Runs a command to its end as one start of a ranking, and prints how that went: python one_start.py SETTINGS."""

import json
import os
import signal
import sys
from pathlib import Path

from attnbench.config.schema import CellConfig
from attnbench.errors import InputError
from attnbench.processes.messages import ScriptOrders
from attnbench.protection.probe import best_mechanism
from attnbench.protection.rules import Rules, caches_for
from attnbench.script.launch import Start

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
settings = json.loads(sys.argv[1])
run, here = Path(settings["run"]).resolve(), Path.cwd()
config = CellConfig(script={"command": settings["command"], "directory": str(here)})
allowed = tuple(Path(path).resolve() for path in settings["may_write"])
rules = Rules(best_mechanism()[0], run / "cache", allowed, caches_for(os.environ, here))
outcome = {"starts": 0, "stopped": None}
while rules:
    outcome["starts"] += 1
    outcome["mechanism"] = rules.mechanism
    (log := run / "log").unlink(missing_ok=True)
    try:
        with Start(ScriptOrders(config), run / "cache/recording", log, rules, 120) as start:
            start.receive()
    except InputError as error:
        outcome["stopped"] = error.message
    rules = start.start_again and start.start_again.rules
print(json.dumps(outcome | {"failed": not start.has_ended_well, "output": log.read_text()}))
