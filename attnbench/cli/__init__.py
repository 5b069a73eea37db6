"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import io
import json
import re
import shlex
import sys
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import typer
from typer.core import TyperGroup

from attnbench import __version__
from attnbench.errors import InputError, require_a_platform_with_fork
from attnbench.redaction import remember, secrets_in

_BEGINS_A_COMMAND = re.compile(
    r"([^=]*/)?(python[\d.]*|torchrun|accelerate|deepspeed|bash|uv)|[^=]+\.(?P<suffix>py|sh)"
)


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Keep secrets out of the parser's complaints, which quote the arguments that it did not expect."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message") and hasattr(error, "message"):  # typer does not export their class
                from attnbench.report.labels import printable

                error.message = printable(error.message)
            raise


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"attnbench {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Which attention should I train with, for this model, on this GPU, and why?"""


_CONFIG = "A YAML file, or a shipped config such as quickstart or gpt2."
Config = Annotated[str, typer.Argument(help=_CONFIG)]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="key=value fixes a key; key=a,b sweeps it.")
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="A new folder, or one to resume.")]
Plugins = Annotated[
    list[Path] | None, typer.Option(exists=True, dir_okay=False, resolve_path=True, help="A file of backends.")
]
ReportFormat = Literal["html", "md", "csv", "json"]


@app.command()
def run(
    context: typer.Context,
    config: Annotated[str | None, typer.Argument(help=f"{_CONFIG} A script needs none.")] = None,
    overrides: Overrides = None,
    out: Out = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells, and those that could not run.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Exit with 1 unless every cell is ok.")] = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Only the I-th of N parts, from 1.")] = None,
) -> None:
    """Check, time and rank the cells of a config, or search the fastest way to train a script: run -- python train.py

    A cell is one row of the ranking. For a quick look, name the rows and take one trial, as in
    attention=sdpa,flash_attn measure.trials=1. `attnbench schema --format md` lists all keys.
    """
    from attnbench.cli.commands import list_cells, run_and_print
    from attnbench.config.experiment import Experiment
    from attnbench.results.shards import parse_shard

    part = None if shard is None else parse_shard(shard)
    command, arguments = context.obj, overrides or []
    if command and config and "=" in config and not Path(config).is_file():
        arguments, config = [config, *arguments], None
    if config is None and not command:
        raise InputError("name a config, as in `attnbench run gpt2`, or a script: attnbench run -- python train.py")
    experiment = Experiment(config, arguments, command)
    if dry_run:
        raise typer.Exit(list_cells(experiment, strict, part))
    raise typer.Exit(run_and_print(experiment, out, strict, part))


@app.command("exec")
def exec_(
    context: typer.Context,
    choice: Annotated[str, typer.Argument(metavar="BACKEND|RUN_FOLDER", help="A backend, or a run for its winner.")],
    changes: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as compile=inductor or precision=bf16.")
    ] = None,
    plugin: Plugins = None,
) -> None:
    """Train an unchanged script with a run's winner, to its end: exec runs/train -- python train.py

    After a run's folder, key=value chooses among its rows. After a backend or as_is, it makes that change.
    """
    from attnbench.cli.execute import execute

    execute(choice, changes or [], list(map(str, plugin or ())), context.obj)


@app.command()
def fit(config: Config, overrides: Overrides = None, out: Out = None) -> None:
    """Train the cells of a config for real, with validation, checkpoints and logs."""
    from attnbench.cli.commands import fit_and_print

    raise typer.Exit(fit_and_print(config, overrides or (), out))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="One run, several runs, or the shards of one.")],
    format: Annotated[
        ReportFormat | None, typer.Option(help="Default: by --out's suffix, or html. The others go to standard output.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it to this file.")] = None,
) -> None:
    """Write the report of finished or unfinished runs."""
    from attnbench.cli.commands import report_runs

    suffix = out.suffix[1:].lower() if out else ""
    report_runs(runs, format or (suffix if suffix in get_args(ReportFormat) else "html"), out)


@app.command()
def compare(
    old: Annotated[Path, typer.Argument(help="A run's folder.")],
    new: Annotated[Path, typer.Argument(help="A later run of the same settings.")],
    fail_slower: Annotated[str, typer.Option(metavar="PERCENT", help="The slowdown that is a regression.")] = "3%",
    run_noise: Annotated[str, typer.Option(metavar="PERCENT", help="How far two equal runs differ.")] = "2%",
) -> None:
    """Say what changed between two runs. Exits with 1 on a regression."""
    from attnbench.cli.commands import print_changes

    raise typer.Exit(print_changes(old, new, fail_slower, run_noise))


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Remove all of it.")] = False) -> None:
    """Say where compiled code is kept between runs, and how much."""
    from attnbench.cli.commands import print_cache

    print_cache(clear)


@app.command()
def schema(format: Literal["json", "md"] = "json") -> None:
    """Print the config's JSON Schema, for editors, or its keys as a page."""
    from attnbench.config.docs import json_schema, keys_page

    print(json.dumps(json_schema(), indent=1) if format == "json" else keys_page().rstrip())


@app.command()
def backends(
    check: Annotated[bool, typer.Option("--check", help="Also check each against the float64 oracle.")] = False,
    plugin: Plugins = None,
) -> None:
    """What works on this machine, why not, and how to install it."""
    from attnbench.cli.commands import print_backends

    raise typer.Exit(print_backends(tuple(map(str, plugin or ())), check))


def _split_off_command(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split the arguments into attnbench's own and the script's command, which follows `--`."""
    if not arguments or arguments[0] not in ("run", "exec"):
        return arguments, []
    if "--" not in arguments:
        _refuse_a_command_among(arguments)
        return arguments, []
    return arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]


def _refuse_a_command_among(arguments: list[str]) -> None:
    for place, (before, word) in enumerate(pairwise(arguments), 1):
        if before not in ("--plugin", "--out") and (found := _BEGINS_A_COMMAND.fullmatch(word)):
            program = {"py": ["python"], "sh": ["sh"]}.get(found["suffix"], [])
            remember(secrets_in(arguments[place:], {}))
            right = shlex.join(["attnbench", *arguments[:place], "--", *program, *arguments[place:]])
            raise InputError(f"a script's command comes after `--`: {right}")


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a finished run must not fail on printing × in an ASCII locale
    try:
        require_a_platform_with_fork()
        ours, command = _split_off_command(sys.argv[1:] if arguments is None else arguments)
        remember(secrets_in(ours, {}))
        app(ours, prog_name="attnbench", obj=command)
    except InputError as error:
        from attnbench.report.labels import printable

        print(*map(printable, error.lines), sep="\n", file=sys.stderr)
        sys.exit(2)
