"""The secrets in a config. A cell's process gets them, and all that is stored or shown gets placeholders."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from attnbench.config.schema import CellConfig
from attnbench.config.workloads import filled
from attnbench.errors import InputError
from attnbench.redaction import ambient_secrets, placeholders_in, redact_tree, secrets_in, secrets_in_tree


def secrets_of(config: CellConfig) -> list[str]:
    """List the secrets that this cell's process can know: those of its config, and those of our own environment."""
    return list(dict.fromkeys([*_own_secrets(config), *ambient_secrets()]))


def _own_secrets(config: CellConfig) -> list[str]:
    found = secrets_in_tree(config.model_dump(mode="json", exclude_defaults=True))
    if config.script:
        found += secrets_in(config.script.filled(config.vars), {})
        found += secret_vars(config.script.command, config.vars).values()
    return found


def secret_vars(command: Sequence[str], variables: Mapping[str, int | str]) -> dict[str, str]:
    """Find the variables whose place in the command makes them a secret, as in `--password={x}`."""
    secrets, found = secrets_in(filled(command, variables), {}), {}
    for name, value in variables.items() if secrets else ():
        others = secrets_in(filled(command, {key: item for key, item in variables.items() if key != name}), {})
        if any(str(value) in secret for secret in secrets if secret not in others):
            found[f"vars.{name}"] = str(value)
    return found


def hidden(tree: Any, configs: Iterable[CellConfig], more: Iterable[str] = ()) -> Any:
    """Copy what JSON can hold, with placeholders for its secrets, for those of these cells, and for `more`."""
    secrets, names = [*more, *ambient_secrets()], set[str]()
    for config in configs:
        secrets += _own_secrets(config)
        names.update(secret_vars(config.script.command, config.vars) if config.script else ())
    return redact_tree(tree, dict.fromkeys(secrets), names)


def stored_form(config: CellConfig) -> dict[str, Any]:
    """Give the config as it may be written to a file."""
    form: dict[str, Any] = hidden(config.model_dump(mode="json"), [config])
    return form


def unfilled(tree: Any) -> list[str]:
    """List the placeholders in what JSON can hold."""
    return placeholders_in(json.dumps(tree))


def require_filled_in(tree: Any) -> None:
    """Raise InputError for a printed command or a stored config that is used as it stands."""
    if found := unfilled(tree):
        raise InputError(f"fill in {', '.join(found)}: attnbench printed that in the place of a secret")
