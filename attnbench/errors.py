import os
from collections.abc import Sequence

from attnbench.redaction import redact_message


class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the place, the cause and the way out.

    `key` is the config key to blame, if there is one. The main process then adds the line that sets it.
    `details` are the last lines that a script printed. Secrets are taken out of both.
    """

    def __init__(self, message: str, *, key: str | None = None, details: Sequence[str] = ()) -> None:
        message, details = redact_message(message), list(map(redact_message, details))
        self.message, self.key = message, key
        self.lines = [f"{key}: {message}" if key else message]
        if details:
            self.lines += ["The script's last lines:", *(f"    {line}" for line in details)]
        super().__init__("\n".join(self.lines))


def require_a_platform_with_fork() -> None:
    if not hasattr(os, "fork"):
        raise InputError("attnbench needs Linux or macOS, since it forks its processes. On Windows, use WSL 2")
