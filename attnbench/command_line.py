"""Commands as lists of words: our own, and what those of a script say before it has run."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise, takewhile
from pathlib import Path

from attnbench.errors import InputError
from attnbench.redaction import ambient_secrets, placeholders_in, redact_tree, secrets_in

_WITHOUT_SITE = re.compile(r"-[bBdEiIOPqsuv]*S[A-Za-z]*")
# A daemon or another machine runs what these are given, so neither our variables nor the protection reach it.
_ELSEWHERE = ("docker", "podman", "nerdctl", "kubectl", "ssh")
_STARTS_A_TRAINING = re.compile(r"(^|[\s/])(python[\d.]*|torchrun|accelerate|deepspeed)(\s|$)|\.(py|sh)(\s|$)")


def python_calling(function: Callable[..., object], *arguments: int) -> list[str]:
    """Return a command that calls one of our functions in a new Python, which finds the packages that this one does."""
    module, name = function.__module__, function.__name__
    call = f"import sys; sys.path[:] = {sys.path!r}; from {module} import {name}; {name}(*{arguments})"
    return [sys.executable, "-c", call]


def script_name(command: Sequence[str]) -> str:
    """A name for the run's folder: that of the script's file or module."""
    # One word can be a shell's whole line, such as "HF_TOKEN=... python train.py".
    redacted: list[str] = redact_tree(command, [*secrets_in(command, {}), *ambient_secrets()])
    command = [word.rpartition(" ")[2] if placeholders_in(word) else word for word in redacted]
    files = [Path(word).stem for word in command if word.endswith((".py", ".sh"))]
    modules = [word.rpartition(".")[2] for flag, word in pairwise(command) if flag == "-m"]
    return re.sub(r"[^\w-]", "", [*files, *reversed(modules), Path(command[0]).name][0]) or "script"


def require_startable(command: Sequence[str], directory: str, env: Mapping[str, str]) -> None:
    """Raise InputError for a command that no program takes, or that attnbench cannot get into."""
    program = str(Path(directory, command[0])) if os.sep in command[0] else command[0]
    if not shutil.which(program, path=env.get("PATH")):
        hint = "The command goes through no shell: give each word by itself, and set variables before `attnbench`"
        if command[0].endswith(".py"):
            hint = f"Write: -- python {shlex.join(command)}"
        raise InputError(f'there is no program "{command[0]}" to start. {hint}')
    if why := why_it_skips_the_pth_file(command) or why_it_trains_elsewhere(command):
        raise InputError(why)


def why_it_skips_the_pth_file(command: Sequence[str]) -> str | None:
    flags = takewhile(lambda word: word.startswith("-") and word not in ("-m", "-c"), command[1:])
    if not Path(command[0]).name.startswith("python") or not any(map(_WITHOUT_SITE.fullmatch, flags)):
        return None
    return "the command starts Python with -S, which skips the .pth file by which attnbench gets in. Leave that out"


def why_it_trains_elsewhere(command: Sequence[str]) -> str | None:
    program = Path(command[0]).name
    if program not in _ELSEWHERE or not _STARTS_A_TRAINING.search(" ".join(command[1:])):
        return None
    return f"the command has {program} start the training, where attnbench cannot follow. Start attnbench in there"
