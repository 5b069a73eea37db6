"""The fork server: imports torch and Lightning once, never touches CUDA, and forks a process for each job.

multiprocessing has one too, but only one for all environments, and its children run the user's `__main__` again.
"""

import contextlib
import gc
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection, wait

from attnbench.processes.logs import LogWriter

# Apple's frameworks do not survive a fork, so there each worker starts a new interpreter.
SPAWN = sys.platform == "darwin"
_PIPE_BYTES = 1 << 16


def command(function: str, descriptor: int) -> list[str]:
    """Calls a function of this module in a new interpreter, which finds the packages that this one finds."""
    code = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as server; server.{function}({descriptor})"
    return [sys.executable, "-c", code]


def serve(descriptor: int) -> None:
    control = socket.socket(fileno=descriptor)
    if not SPAWN:
        _import_unless_orphaned()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        if os.fork() == 0:
            control.close()
            _exit_after(_keep, *descriptors)
        for passed in descriptors:
            os.close(passed)
    os._exit(0)


def _import_unless_orphaned() -> None:
    parent = os.getppid()
    signal.signal(signal.SIGALRM, lambda *_: None if os.getppid() == parent else os._exit(0))
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
    gc.disable()  # collecting would take a quarter of the imports' time, and find little
    import_module("attnbench.processes.worker").preload()
    gc.freeze()  # no child then has to look through all that was imported
    gc.enable()
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _keep(data: int, life: int) -> None:
    """Watches one worker from outside, where no hang of its own can reach: kills its group when the pipe closes.

    It also writes the worker's output to its log, whose file and secrets are the first message on that pipe.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    lifeline, (output, their_output) = Connection(life), os.pipe()
    log = LogWriter(*lifeline.recv())
    worker = os.fork()
    if worker == 0:
        lifeline.close()
        log.close()
        os.dup2(their_output, 1)
        os.dup2(their_output, 2)
        os.close(output)
        os.close(their_output)
        os.setpgid(0, 0)
        if SPAWN:
            os.set_inheritable(data, True)
            os.execv(sys.executable, command("work", data))
        _exit_after(work, data)
    os.close(data)
    with contextlib.suppress(OSError):
        os.setpgid(worker, worker)  # too, so that the group exists whichever process runs first
    ended, status = 0, 0
    os.set_blocking(output, False)  # our own copy of its other end stays open, so it is never at its end
    with contextlib.suppress(OSError):
        lifeline.send(worker)
        while not ended and lifeline not in (ready := wait([lifeline, output], 0.01)):
            if ready:
                log.write(os.read(output, _PIPE_BYTES))
            ended, status = os.waitpid(worker, os.WNOHANG)
    with contextlib.suppress(OSError):
        os.killpg(worker, signal.SIGKILL)
    if not ended:
        _, status = os.waitpid(worker, 0)
    with contextlib.suppress(BlockingIOError):
        log.write(os.read(output, 16 * _PIPE_BYTES))  # once, since a process that has left the group may write for ever
    log.close()
    with contextlib.suppress(OSError):
        lifeline.send(os.waitstatus_to_exitcode(status))


def work(descriptor: int) -> None:
    import_module("attnbench.processes.worker").work(Connection(descriptor))


def _exit_after(function: Callable[..., None], *arguments: int) -> None:
    """A forked process must never return into the server's loop."""
    code = 1
    try:
        function(*arguments)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(code)
