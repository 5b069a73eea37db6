"""Switches experiment trackers off where a run begins, since an argument in the script's code beats their variables."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from attnbench.script.offline.wrapping import Tell, bind, edit_arguments, wrap

_TRACKIO_DESTINATIONS = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")


def _force_mode(owner: Any, function: str, mode: str, tell: Callable[[], None], harmless: tuple[str, ...] = ()) -> None:
    def edit(arguments: dict[str, Any]) -> None:
        if arguments.get("mode") not in (mode, *harmless):
            tell()
            arguments["mode"] = mode

    edit_arguments(owner, function, edit)


def disable_wandb(wandb: Any, scratch: Path, tell: Tell) -> None:
    if hasattr(wandb, "init"):  # a folder of logs with this name can be imported too
        _force_mode(wandb, "init", "disabled", partial(tell, "wandb"))


def disable_swanlab(swanlab: Any, scratch: Path, tell: Tell) -> None:
    if hasattr(swanlab, "init"):
        _force_mode(swanlab, "init", "disabled", partial(tell, "SwanLab"))


def disable_neptune(containers: Any, scratch: Path, tell: Tell) -> None:
    # Only a run can be offline. The debug mode keeps the others in memory.
    for kind, mode in {"Run": "offline", "Model": "debug", "ModelVersion": "debug", "Project": "debug"}.items():
        _force_mode(getattr(containers, kind), "__init__", mode, partial(tell, "Neptune"), ("read-only", "debug"))


def disable_neptune_scale(run: Any, scratch: Path, tell: Tell) -> None:
    _force_mode(run.Run, "__init__", "disabled", partial(tell, "Neptune"))


def disable_comet(online: Any, scratch: Path, tell: Tell) -> None:
    """Disable the class that `comet_ml.start`, `ExistingExperiment` and Lightning's logger all end up in."""

    def edit(arguments: dict[str, Any]) -> None:
        tell("Comet")
        arguments["disabled"] = True

    edit_arguments(online.Experiment, "__init__", edit)
    # A disabled experiment ignores all other logging, but raises here.
    online.Experiment.log_artifact = lambda experiment, artifact: None


def skip_comets_lookup(status: Any, scratch: Path, tell: Tell) -> None:
    """Given a key, `comet_ml.start` finds out whether that experiment exists by adding a run to it."""
    status.check_experiment_already_exists = lambda parameters: parameters.is_get()


def disable_clearml(module: Any, scratch: Path, tell: Tell) -> None:
    task = module.Task
    task.set_offline(True)
    task.set_offline = staticmethod(lambda offline_mode=False: None)
    init = task.init.__func__

    def told(cls: type, /, *arguments: Any, **named: Any) -> Any:
        tell("ClearML")
        return init(cls, *arguments, **named)

    told.__wrapped__ = init  # type: ignore[attr-defined]
    task.init = classmethod(told)


def disable_trackio(trackio: Any, scratch: Path, tell: Tell) -> None:
    """Leave Trackio only its local database, which `TRACKIO_DIR` has moved into the scratch folder."""
    if not hasattr(trackio, "init"):
        return

    def edit(arguments: dict[str, Any]) -> None:
        tell("Trackio")
        for name in _TRACKIO_DESTINATIONS:
            os.environ.pop(f"TRACKIO_{name.upper()}", None)
            if name in arguments:
                arguments[name] = None
        if arguments.get("resume") == "must":  # the earlier run is not in that database
            arguments["resume"] = "allow"

    def skip(original: Callable[..., str], /, *arguments: Any, **named: Any) -> str:
        tell("Trackio")
        given = bind(original, *arguments, **named).arguments
        return str(given.get("new_space_id") or given["space_id"] or given["project"])

    edit_arguments(trackio, "init", edit)
    for name in ("sync", "freeze"):
        if hasattr(trackio, name):  # older versions have neither
            wrap(trackio.deploy, name, skip)
            setattr(trackio, name, getattr(trackio.deploy, name))
