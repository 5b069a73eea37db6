"""Stops a build that would lack the three linked folders. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup

for name in ("attention", "models", "configs"):
    if not (Path(__file__).parent / "attnbench" / name).is_dir():
        raise SystemExit(
            f"attnbench/{name} must be a symbolic link to ../{name}, and this checkout has none. "
            "Clone again with `git clone -c core.symlinks=true`."
        )

setup()
