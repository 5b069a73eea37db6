"""Keeps a ranking from publishing anything: to the Hugging Face hub, to S3 or GCS, or to an experiment tracker.

attnbench adds `environment(...)` to the variables of the script's command, and each Python of that command calls
`switch_off(...)` as it starts. Writes are then answered here as if they had succeeded, while reads go out as before.

Every Python pays for this file's imports. So the code for a library is loaded only once the script imports the library.
"""

import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType

from attnbench.attention.after_import import after_import

# A library's module, and the function of this package that is called with it, the scratch folder and `tell`.
_CHANGES = {
    "huggingface_hub.hf_api": "hub.skip_uploads",
    "huggingface_hub.utils._http": "hub.answer_writes",
    "botocore.client": "s3.change_botocore",
    "awscli.botocore.client": "s3.change_botocore",
    "aiobotocore.client": "s3.change_aiobotocore",
    "boto3.s3.transfer": "s3.avoid_native_transfers",
    "google.cloud.storage": "gcs.change_google_client",
    "google.cloud.storage.transfer_manager": "gcs.avoid_xml_uploads",
    "gcsfs": "gcs.change_gcsfs",
    "pyarrow.fs": "arrow.change_file_systems",
    "pyarrow.dataset": "arrow.change_datasets",
    "mlflow.tracking._tracking_service.registry": "mlflow_stores.keep_runs_local",
    "mlflow.tracking._model_registry.registry": "mlflow_stores.keep_models_local",
    "mlflow.store.artifact.artifact_repository_registry": "mlflow_stores.keep_artifacts_local",
    "wandb": "trackers.disable_wandb",
    "swanlab": "trackers.disable_swanlab",
    "neptune.metadata_containers": "trackers.disable_neptune",
    "neptune_scale.api.run": "trackers.disable_neptune_scale",
    "comet_ml._online": "trackers.disable_comet",
    "comet_ml.comet_start.experiment_status": "trackers.skip_comets_lookup",
    "clearml.task": "trackers.disable_clearml",
    "trackio": "trackers.disable_trackio",
}

_tell: Callable[[str], None] | None = None


def switch_off(scratch: Path, tell: Callable[[str], None]) -> None:
    """Hold back what this process would publish, and keep it in the folder `scratch` where the script may read it back.

    `tell` gets a short name, such as "uploads to S3", whenever something is really held back. Only the first call in a
    process has an effect, since Python can run a .pth file twice.
    """
    global _tell
    if _tell is not None:
        return
    _tell = tell
    os.environ.update(_switches(scratch))
    for module, function in _CHANGES.items():
        after_import(module, partial(_change, function, scratch, tell))


def environment(scratch: Path, inherited: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to add to a command's `inherited` ones. This also writes stand-ins into `scratch`."""
    from attnbench.script.offline.programs import write_stand_ins

    path = inherited.get("PATH", os.environ.get("PATH", os.defpath))
    folder = scratch.absolute() / "programs"
    found = write_stand_ins(folder, path, f"from {__name__} import stand_in; stand_in()")
    return _switches(scratch) | _no_git_push(inherited) | ({"PATH": f"{folder}{os.pathsep}{path}"} if found else {})


def _no_git_push(inherited: Mapping[str, str]) -> dict[str, str]:
    """A repository on the hub is one of git's. A push fails for want of this protocol, and a fetch still works."""
    first = int(inherited.get("GIT_CONFIG_COUNT") or 0)
    starts = dict(enumerate(("https://", "http://", "ssh://", "git@"), first))
    return (
        {"GIT_CONFIG_COUNT": str(first + len(starts))}
        | {f"GIT_CONFIG_KEY_{n}": "url.no-push-in-a-ranking://.pushInsteadOf" for n in starts}
        | {f"GIT_CONFIG_VALUE_{n}": start for n, start in starts.items()}
    )


def stand_in() -> None:
    """Run in place of the program whose path and arguments are on the command line."""
    from attnbench.script.offline.programs import run

    # A command can clear the variables that make the .pth file call `switch_off`. The upload is held back all the same.
    run(Path(sys.argv[1]), sys.argv[2:], _tell or (lambda name: None))


def _switches(scratch: Path) -> dict[str, str]:
    """Return the trackers' own switches, which also reach programs that attnbench does not get into."""
    return {
        "WANDB_MODE": "disabled",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "offline",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_ERROR_TRACKING_ENABLE": "0",  # a disabled experiment would still report its warnings
        "CLEARML_OFFLINE_MODE": "1",
        # Runs that were left in the user's own folders would be published by a later sync.
        "NEPTUNE_DATA_DIRECTORY": str(scratch.absolute() / "neptune"),
        "TRACKIO_DIR": str(scratch.absolute() / "trackio"),
    }


def _change(function: str, scratch: Path, tell: Callable[[str], None], library: ModuleType) -> None:
    file, name = function.split(".")
    getattr(import_module(f"{__name__}.{file}"), name)(library, scratch.absolute(), tell)
