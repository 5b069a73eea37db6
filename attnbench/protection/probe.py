"""Finds out which mechanism this machine allows, by trying each in a process of its own."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from attnbench.command_line import python_calling
from attnbench.errors import InputError
from attnbench.protection.private_folders import PrivateFolders
from attnbench.protection.requests import Listener
from attnbench.protection.rules import Mechanism
from attnbench.protection.system_calls import install_filter


def best_mechanism() -> tuple[Mechanism, str | None]:
    """Return it, and why there is no view if that is so. Raises InputError where nothing can protect the files."""
    if sys.platform != "linux":
        raise _refusal("that needs Linux")
    if why := _why_not(try_guard):
        raise _refusal(f"the kernel refuses a seccomp filter with a listener ({why})")
    why = _why_not(try_view)
    return "guard" if why else "view", why


def _refusal(why: str) -> InputError:
    return InputError(
        f"attnbench cannot keep the script from changing your files here, since {why}. A ranking starts the script "
        "several times and cuts it short. To rank it anyway, move its earlier output away, and add before `--`: "
        "script.protect=false"
    )


def _why_not(trial: Callable[[], None]) -> str | None:
    done = subprocess.run(python_calling(trial), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    return done.stderr.strip().rpartition("\n")[2].rpartition("] ")[2] or "it failed" if done.returncode else None


def try_view() -> None:
    base = Path(tempfile.mkdtemp(prefix="attnbench-"))
    if child := os.fork():  # only a process outside the namespace can be sure to remove just this folder
        status = os.waitpid(child, 0)[1]
        for folder in (*base.iterdir(), base):
            folder.rmdir()
        sys.exit(bool(status))
    PrivateFolders(base, on_disk=False)


def try_guard() -> None:
    """Hold one call of a child, read its path, and let it go on. The view needs all of that too."""
    # This process is under the filter too, and makes no call that it holds.
    listener, seen = Listener(install_filter(with_lookups=False, with_io_uring=True)), []
    if not (child := os.fork()):
        try:
            os.chdir("/")
        except OSError as error:
            print(error, file=sys.stderr, flush=True)
            os._exit(1)
        os._exit(0)
    listener.serve(lambda request: seen.append(request.path), lambda process, path: None)
    os._exit(bool(os.waitpid(child, 0)[1]) or seen != [Path("/")])
