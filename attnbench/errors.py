class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the place, the cause and the way out.

    `key` is the config key to blame, if there is one. The main process then adds the line that sets it.
    """

    def __init__(self, message: str, *, key: str | None = None) -> None:
        super().__init__(f"{key}: {message}" if key else message)
        self.message, self.key = message, key
