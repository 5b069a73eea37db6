class InputError(ValueError):
    """Something that the user gave cannot be used. The message names the place, the cause and the way out."""
