"""Keeps a ranking's short trainings out of experiment trackers. It needs only the standard library."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "CLEARML_OFFLINE_MODE": "1",
}


def switch_off(after_import: Callable[[str, Callable[[Any], None]], None], scratch: Path) -> None:
    store = f"sqlite:///{scratch / 'mlflow.db'}"  # MLflow has no switch
    os.environ.update(_OFF, MLFLOW_TRACKING_URI=store)
    # What a script passes in its code would beat those variables.
    for tracker in ("wandb", "swanlab"):
        after_import(tracker, _always_disabled)
    after_import("mlflow", lambda mlflow: setattr(mlflow, "set_tracking_uri", lambda uri: None))


def _always_disabled(tracker: Any) -> None:
    init = getattr(tracker, "init", None)  # a folder of logs with this name can be imported too

    def disabled(*arguments: Any, **named: Any) -> Any:
        assert init
        return init(*arguments, **{**named, "mode": "disabled"})

    if init:
        tracker.init = functools.wraps(init)(disabled)
