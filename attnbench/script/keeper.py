"""Runs a script's command, and kills all that it started once it ends or attnbench's pipe closes.

A process group would not do: torchrun gives each worker a session of its own. This file is run by its path.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_SET_CHILD_SUBREAPER = 36


def keep(environment_file: str, last_seen: str, command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans then become ours, and not init's
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    environment = os.environ | json.loads(Path(environment_file).read_text()) | {"ATTNBENCH_KEEPER": str(os.getpid())}
    try:
        script = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
        while script.poll() is None and not select.select([sys.stdin], [], [], 0.02)[0]:
            pass
        return script.returncode or 0
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _kill_descendants()
        Path(last_seen).touch()


def _kill_descendants() -> None:
    while processes := psutil.Process().children(recursive=True):
        # All are stopped first, so that none runs a handler or its next command when another dies.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in processes:
                with suppress(psutil.Error):
                    process.send_signal(number)
        psutil.wait_procs(processes, timeout=1)


if __name__ == "__main__":
    status = keep(sys.argv[1], sys.argv[2], sys.argv[3:])
    sys.exit(status if status >= 0 else 128 - status)
