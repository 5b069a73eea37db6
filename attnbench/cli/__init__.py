"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from attnbench import __version__
from attnbench.errors import InputError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"attnbench {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Which attention should I train with, for this model, on this GPU, and why?"""


@app.command()
def run(
    config: Annotated[str, typer.Argument(help="A YAML file, or a shipped config such as quickstart or gpt2.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="key=value fixes a key; key=a,b sweeps it.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder, or a run to resume.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells and the refusals.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 unless every cell is ok.")] = False,
) -> None:
    """Check, time and rank the cells of a config."""
    from attnbench.cli.run import list_cells, run_and_print
    from attnbench.config.experiment import Experiment

    experiment = Experiment(config, overrides or ())
    if dry_run:
        raise typer.Exit(list_cells(experiment, strict))
    raise typer.Exit(
        run_and_print(experiment, out, shlex.join(["attnbench", "run", config, *(overrides or ())]), strict)
    )


@app.command()
def backends(
    check: Annotated[bool, typer.Option("--check", help="Also check each against the float64 oracle.")] = False,
    plugin: Annotated[
        list[Path] | None, typer.Option(exists=True, dir_okay=False, resolve_path=True, help="A file of backends.")
    ] = None,
) -> None:
    """What works on this machine, why not, and how to install it."""
    from attnbench.cli.backends import print_backends

    raise typer.Exit(print_backends(tuple(map(str, plugin or ())), check))


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="attnbench")
    except InputError as error:
        from attnbench.report.labels import printable

        print(printable(str(error)), file=sys.stderr)
        sys.exit(2)
