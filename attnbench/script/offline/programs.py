"""Stands in for the programs with which launch scripts upload: aws, gsutil, gcloud, s5cmd and the hub's two.

A stand-in comes first on PATH. It ends with success if its command would change a bucket or a repository, and otherwise
becomes the real program.
"""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from attnbench.script.offline.wrapping import GCS, HUB, S3, Tell


class _Program(NamedTuple):
    """A program's verbs, as patterns. The first verb of a command decides, and `_COPIES` are common to all."""

    service: str
    writes: str
    reads: str
    groups: tuple[str, ...] = ()  # the words that lead to storage, if the program does other things too


_HUB = _Program(
    HUB,
    "upload|upload-large-folder|create|delete|rm|remove|move|duplicate|settings",
    "download|cache|auth|jobs|endpoints|ls|list|info",
)
_PROGRAMS = {
    "aws": _Program(
        S3,
        "rm|mb|rb|website|(put|delete|create|copy|upload|complete|abort|restore|rename|update)-[a-z-]+",
        "ls|presign|wait|(get|head|list|select)-[a-z-]+",
        ("s3", "s3api"),
    ),
    "s5cmd": _Program(S3, "rm|mb|rb|pipe", "ls|cat|du|head|select|presign|run"),
    "gsutil": _Program(GCS, "rm|mb|rb|compose|rewrite|setmeta|set|ch", "ls|cat|du|stat|hash|get|signurl|help"),
    "gcloud": _Program(GCS, "rm|create|delete|update|compose|restore", "ls|cat|du|hash|list|describe", ("storage",)),
    "hf": _HUB,
    "huggingface-cli": _HUB,
}
_COPIES = "cp|mv|sync|rsync"
_REMOTE = ("s3://", "gs://", "hf://")
# Options that take no value. Any other is taken to have one, so a doubt can only make a download look like an upload.
_FLAGS = ("--recursive", "-r", "-R", "--quiet", "-q", "--no-progress", "--only-show-errors", "--no-sign-request")
_FLAGS_OF_SYNC = ("--delete", "--size-only", "--exact-timestamps", "--no-clobber", "-n")


def write_stand_ins(folder: Path, path: str, code: str) -> bool:
    """Write a stand-in that runs `code` for each program that is on `path`, and return whether there was any."""
    elsewhere = os.pathsep.join(entry for entry in path.split(os.pathsep) if entry != str(folder))
    found = {name: real for name in _PROGRAMS if (real := shutil.which(name, path=elsewhere))}
    for name, real in found.items():
        folder.mkdir(exist_ok=True)
        # With -P, a file of the script's folder cannot hide a module of the standard library.
        command = shlex.join([sys.executable, "-P", "-c", code, str(Path(real).absolute())])
        unfinished = folder / f".{name}"  # another start may be running the stand-in
        unfinished.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        unfinished.chmod(0o755)
        unfinished.replace(folder / name)
    return bool(found)


def run(real: Path, words: list[str], tell: Tell) -> None:
    service = _PROGRAMS[real.name].service
    allowed = harmless_part(real.name, words)
    if allowed != words:
        tell(service)
    if allowed is None:
        print(f"attnbench held back this call of {real.name}, since a ranking publishes nothing.", file=sys.stderr)
        if "-" in words or "pipe" in words or "-I" in words:
            while sys.stdin.buffer.read(1 << 20):  # or the program that feeds it would die of a broken pipe
                pass
    elif real.name == "s5cmd" and (verb := _verb("s5cmd", words)) is not None and words[verb] == "run":
        sys.exit(_run_list(real, words[: verb + 1], words[verb + 1 :], tell))
    else:
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.execv(real, [str(real), *allowed])


def harmless_part(program: str, words: list[str]) -> list[str] | None:
    """Return the arguments to run the real program with, or None if all that the command does is a remote change."""
    at = _verb(program, words)
    if at is None or "--help" in words:
        return words
    if re.fullmatch(_PROGRAMS[program].writes, words[at]):
        return None
    remote = [index for index, word in enumerate(words) if index > at and word.startswith(_REMOTE)]
    if not remote or not re.fullmatch(_COPIES, words[at]):
        return words
    if not _has_operand(words[remote[-1] + 1 :]):  # so the last address is the destination
        return None
    return [*words[:at], "cp", *words[at + 1 :]] if words[at] == "mv" else words


def _verb(name: str, words: list[str]) -> int | None:
    program = _PROGRAMS[name]
    start = next((at for at, word in enumerate(words) if not program.groups or word in program.groups), len(words))
    verbs = f"{program.writes}|{program.reads}|{_COPIES}"
    return next((at for at in range(start, len(words)) if re.fullmatch(verbs, words[at])), None)


def _has_operand(words: list[str]) -> bool:
    option = None  # the one that the next word would be a value of
    for word in words:
        if word.startswith("-") and word != "-":
            option = None if "=" in word or word in _FLAGS + _FLAGS_OF_SYNC else word
        elif option is None:
            return True
        elif option != "--grants":  # the one that takes several
            option = None
    return False


def _run_list(real: Path, words: list[str], files: list[str], tell: Tell) -> int:
    """Give `s5cmd run` only the harmless lines of its list of commands, which is in a file or on standard input."""
    lines = Path(files[-1]).read_text() if files else sys.stdin.read()
    kept = []
    for line in lines.splitlines():
        command = shlex.split(line, comments=True)
        allowed = harmless_part("s5cmd", command)
        if allowed != command:
            tell(S3)
        if allowed:
            kept.append(line if allowed == command else shlex.join(allowed))
    return subprocess.run([real, *words], input="".join(f"{line}\n" for line in kept), text=True).returncode
