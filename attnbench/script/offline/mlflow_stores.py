"""Keeps what a script logs to MLflow in the scratch folder, while it can still read from its own server.

MLflow has no switch. But every client gets its store from a registry, whichever way the script named the server, so the
registries hand out ours. It is made of MLflow's file stores, the only local ones that mlflow-skinny has.
"""

import os
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock

from attnbench.script.offline.wrapping import Tell, wrap

_READS = ("get_", "search_", "list_")
_WRITES = ("create_", "log_", "set_", "update_", "delete_", "rename_", "restore_", "transition_", "copy_", "finalize_")
_DEFAULT_EXPERIMENT = "0"


def _is_missing(error: Exception) -> bool:
    return getattr(error, "error_code", None) == "RESOURCE_DOES_NOT_EXIST"


class _Store:
    """Writes to a local store. It reads from that one too, and asks the script's store for what is not there."""

    def __init__(self, local: Any, theirs: Callable[[], Any], tell: Tell) -> None:
        self._local, self._theirs, self._tell = local, cache(theirs), tell

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._local, name)
        if name.startswith(_READS):
            return partial(self._read, name)
        return partial(self._write, name) if name.startswith(_WRITES) else found

    def _read(self, method: str, /, *arguments: Any, **named: Any) -> Any:
        try:
            return getattr(self._local, method)(*arguments, **named)
        except Exception as error:
            if not _is_missing(error):
                raise
        return getattr(self._theirs(), method)(*arguments, **named)

    def _write(self, method: str, /, *arguments: Any, **named: Any) -> Any:
        self._tell("MLflow")
        try:
            return getattr(self._local, method)(*arguments, **named)
        except Exception as error:
            if not _is_missing(error):
                raise
        return None  # it was meant for something that only the server has, such as a run that is resumed


class _Runs(_Store):
    def get_experiment_by_name(self, name: str) -> Any:
        """Say that every experiment exists, so that a script which only logs never reaches its server."""
        with FileLock(f"{self._local.root_directory}.lock"):
            found = self._local.get_experiment_by_name(name)
            return found or self._local.get_experiment(self._local.create_experiment(name))

    def create_run(self, experiment_id: str | None, *arguments: Any, **named: Any) -> Any:
        return self._write("create_run", self._local_id(experiment_id), *arguments, **named)

    def create_logged_model(self, experiment_id: str, *arguments: Any, **named: Any) -> Any:
        return self._write("create_logged_model", self._local_id(experiment_id), *arguments, **named)

    def search_runs(self, experiment_ids: list[str], *arguments: Any, **named: Any) -> Any:
        """Search the server, where a script looks for a run to start from. The ranking's own runs are not found."""
        ids = [found for found in map(self._their_id, experiment_ids) if found is not None]
        return (self._theirs() if ids else self._local).search_runs(ids, *arguments, **named)

    def search_logged_models(self, experiment_ids: list[str], *arguments: Any, **named: Any) -> Any:
        store = self._local if all(map(self._is_local, experiment_ids)) else self._theirs()
        return store.search_logged_models(experiment_ids, *arguments, **named)

    def _is_local(self, experiment_id: str | None) -> bool:
        return experiment_id is not None and bool(self._local._has_experiment(str(experiment_id)))

    def _local_id(self, experiment_id: str | None) -> str:
        return str(experiment_id) if self._is_local(experiment_id) else _DEFAULT_EXPERIMENT

    def _their_id(self, experiment_id: str) -> str | None:
        if experiment_id == _DEFAULT_EXPERIMENT or not self._is_local(experiment_id):
            return experiment_id
        found = self._theirs().get_experiment_by_name(self._local.get_experiment(experiment_id).name)
        return found.experiment_id if found else None


class _Models(_Store):
    def search_model_versions(self, *arguments: Any, **named: Any) -> Any:
        return self._theirs().search_model_versions(*arguments, **named)

    def search_registered_models(self, *arguments: Any, **named: Any) -> Any:
        return self._theirs().search_registered_models(*arguments, **named)


def _hand_out(registry: type, kind: type[_Store], module: str, folder: Path, tell: Tell) -> None:
    @cache
    def local() -> Any:
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        with FileLock(f"{folder}.lock"):  # or another process of the script could be setting it up too
            return import_module(module).FileStore(str(folder))

    def get_store(original: Callable[..., Any], /, *arguments: Any, **named: Any) -> _Store:
        return kind(local(), partial(original, *arguments, **named), tell)

    wrap(registry, "get_store", get_store)


def keep_runs_local(module: Any, scratch: Path, tell: Tell) -> None:
    _hand_out(module.TrackingStoreRegistry, _Runs, "mlflow.store.tracking.file_store", scratch / "mlflow", tell)


def keep_models_local(module: Any, scratch: Path, tell: Tell) -> None:
    stores = "mlflow.store.model_registry.file_store"
    _hand_out(module.ModelRegistryStoreRegistry, _Models, stores, scratch / "mlflow-models", tell)


def keep_artifacts_local(module: Any, scratch: Path, tell: Tell) -> None:
    """Drop the artifacts that would go elsewhere: those of a resumed run, or of an experiment with its own location."""

    def drop(*arguments: Any, **named: Any) -> None:
        tell("MLflow")

    def get(original: Callable[..., Any], registry: Any, artifact_uri: str, *arguments: Any, **named: Any) -> Any:
        repository = original(registry, artifact_uri, *arguments, **named)
        # The first two only look up another repository, which comes through here as well.
        if not artifact_uri.startswith(("runs:", "models:", str(scratch), scratch.as_uri())):
            repository.log_artifact = repository.log_artifacts = repository.delete_artifacts = drop
        return repository

    wrap(module.ArtifactRepositoryRegistry, "get_artifact_repository", get)
