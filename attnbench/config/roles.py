"""Answers questions about a cell's keys from the `Role` on each field.

Giving `train.tf32` the role `Role(change="tf32")` is enough for a script to take that key. Rows that set it then get
ids of their own in the command's group, are compared with the plain `as_is`, and name "tf32" in `changes_in`.
"""

from collections.abc import Collection
from typing import Any

from attnbench.attention.catalog import AS_IS
from attnbench.config.schema import BACKEND, CellConfig
from attnbench.settings import Key, SetsApart, picked, roles_in, within, without


def keys_that_set_apart(config: CellConfig, *what: SetsApart) -> list[Key]:
    """List the keys with one of these roles. In a script, all that a row changes is compared with `as_is`."""
    return [
        key
        for key, role in roles_in(config).items()
        if ("compared rows" if config.script and role.change else role.sets_apart) in what
    ]


def is_a_change(key: Key) -> bool:
    """Say whether a script's row that sets this key changes the script."""
    return any(role.change and within(key, own) for own, role in roles_in(CellConfig).items())


def changes_in(config: CellConfig) -> list[str]:
    """Name the changes that a script's row makes, in the order of their keys. The backend is always one."""
    names = [role.change for role in roles_in(config).values() if role.change]
    return [name for name in dict.fromkeys(names) if name == BACKEND or settings_of_changes(config, [name])]


def is_unchanged(config: CellConfig) -> bool:
    """Say whether this is the plain `as_is` row. Another row can keep the script's attention and change the rest."""
    return config.attention == AS_IS and changes_in(config) == [BACKEND]


def settings_of_changes(config: CellConfig, names: Collection[str] | None = None) -> dict[str, Any]:
    """Give the keys of a script's changes, or of those in `names`, as a config would write them."""
    keys = [key for key, role in roles_in(config).items() if role.change and (names is None or role.change in names)]
    return picked(config.model_dump(mode="json"), keys)


def settings_of_the_start(config: CellConfig) -> dict[str, Any]:
    """Give the keys that decide how a script's command is started."""
    return picked(config.model_dump(mode="json"), [key for key, role in roles_in(config).items() if role.starts])


def settings_of_the_weights(config: CellConfig) -> dict[str, Any]:
    """Give the keys that can decide whether a model's stored weights load."""
    rest = without(config.model_dump(mode="json"), keys_that_set_apart(config, "compared rows"))
    return rest | settings_of_the_start(config)
