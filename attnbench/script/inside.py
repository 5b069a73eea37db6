"""Where attnbench begins inside a script's process, right after that has imported torch."""

from typing import Any

from attnbench.attention import intercept


def enter(orders: dict[str, Any]) -> None:
    """Nothing here starts CUDA or a thread, since launchers and loader workers pass through it too."""
    intercept.install()
    if orders["task"] == "exec":
        from attnbench.script.execute import Execution

        Execution(orders["attention"], orders["options"], orders["plugins"])
    elif orders["task"] == "record":
        from attnbench.script.record import Recorder

        Recorder(orders["folder"])
    else:
        from attnbench.script.round import Round

        Round(orders["folder"])
