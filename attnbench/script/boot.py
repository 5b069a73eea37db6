"""How attnbench gets into a script: attnbench.pth calls `enter` as each Python of the command starts.

That happens before any of the script's code, and whatever a launcher does to PYTHONPATH. It also happens in every
loader worker and helper, so this file imports next to nothing until the process has imported torch.
"""

import json
import mmap
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

from attnbench.attention.after_import import after_import
from attnbench.script.names import KEEPER, MARK, ORDERS


@cache  # Python reads the .pth files of a virtual environment twice
def enter() -> object:
    orders = json.loads(os.environ[ORDERS])
    if orders["task"] != "exec":
        _require_the_keeper()
        _go_offline(Path(orders["folder"], "scratch"))
    after_import("torch", lambda torch: _enter_with_torch(orders))
    return _mark()


def _mark() -> mmap.mmap | None:
    """Leave a name in this process's memory map, by which `escapes.py` sees from outside that attnbench is in."""
    if sys.platform != "linux":
        return None
    with os.fdopen(os.memfd_create(MARK), "wb") as file:
        file.truncate(1)
        return mmap.mmap(file.fileno(), 1)


def _require_the_keeper() -> None:
    """Slurm or tmux passes the variables on to a process whose files nothing protects, and that nothing would stop."""
    process, keeper = os.getppid(), int(os.environ[KEEPER])
    while sys.platform == "linux" and process != keeper:
        if not process:
            _stop_this_stranger()
        process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])


def _stop_this_stranger() -> None:
    from attnbench.script import channel

    reason = (
        "the command has another program start its Python, as srun, tmux and ray do, so nothing protects your files "
        "there. Start attnbench in that place instead, as in: srun attnbench run -- python train.py"
    )
    print(f"attnbench: {reason}", file=sys.stderr, flush=True)
    channel.send(channel.Stopped(reason))
    os._exit(1)


def _go_offline(scratch: Path) -> None:
    from attnbench.script.offline import switch_off

    @cache
    def tell(name: str) -> None:
        from attnbench.script import channel

        channel.send(channel.SwitchedOff(name))

    switch_off(scratch, tell)


def _enter_with_torch(orders: dict[str, Any]) -> None:
    """Nothing here starts CUDA or a thread, since launchers and loader workers pass through it too."""
    if any("compile_worker" in word for word in sys.argv[:1]):
        return
    from attnbench.attention import intercept

    intercept.install()
    if orders["task"] == "exec":
        from attnbench.script.execute import make_changes

        make_changes(orders["config"], orders["plugins"], orders["writes_out"], orders["changing_sizes"])
    else:
        from attnbench.script.round import follow_orders

        follow_orders(Path(orders["folder"]))
