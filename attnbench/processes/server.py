"""The fork server: imports torch once, never touches CUDA, and forks a keeper for each job.

It imports in stages. Each job says which it needs, and which to import while it runs, for the jobs that will follow.
multiprocessing has one too, but only one for all environments, and its children run the user's `__main__` again.
"""

import gc
import os
import select
import signal
import socket
import sys
import traceback
from functools import cache
from importlib import import_module
from multiprocessing.connection import Connection

from attnbench.command_line import python_calling
from attnbench.processes.keeper import Keeper, Kept

# Apple's frameworks do not survive a fork, so there each worker starts a new interpreter.
SPAWN = sys.platform == "darwin"
_SECONDS_BETWEEN_JOBS = 0.1  # of those that start side by side


def serve(descriptor: int) -> None:
    control = socket.socket(fileno=descriptor)
    import_once = cache(_import_unless_orphaned)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (received := socket.recv_fds(control, 2, 2))[1]:
        (needed, needed_next), descriptors, *_ = received
        import_once(needed)
        if os.fork() == 0:
            try:
                control.close()
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                main = Connection(descriptors[1])
                Keeper(main, main.recv(), _Worker(descriptors[0])).keep()
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        for passed in descriptors:
            os.close(passed)
        if needed_next > needed and not select.select([control], [], [], _SECONDS_BETWEEN_JOBS)[0]:
            import_once(needed_next)
    os._exit(0)


def _import_unless_orphaned(stage: int) -> None:
    if SPAWN:
        return
    parent = os.getppid()
    signal.signal(signal.SIGALRM, lambda *_: None if os.getppid() == parent else os._exit(0))
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
    gc.disable()  # collecting would take a quarter of the imports' time, and find little
    import_module("attnbench.processes.worker").preload(stage)
    gc.freeze()  # no child then has to look through all that was imported
    gc.enable()
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)


class _Worker(Kept):
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor  # of its pipe to the main process

    def run(self) -> None:
        if SPAWN:
            os.set_inheritable(self.descriptor, True)
            os.execv(sys.executable, python_calling(work, self.descriptor))
        work(self.descriptor)

    def started(self) -> None:
        os.close(self.descriptor)


def work(descriptor: int) -> None:
    import_module("attnbench.processes.worker").work(Connection(descriptor))
