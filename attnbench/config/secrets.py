"""The secrets in a cell's config."""

import os

from attnbench.config.schema import CellConfig
from attnbench.redaction import secrets_in, secrets_in_tree


def secrets_of(config: CellConfig) -> list[str]:
    """List the secrets that this cell's process can know: those of its config, and those of our own environment."""
    words = config.script.filled(config.vars) if config.script else []
    return list(dict.fromkeys([*secrets_in(words, os.environ), *secrets_in_tree(config.model_dump(mode="json"))]))
