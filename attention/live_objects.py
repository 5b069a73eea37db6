"""Lists what Python's garbage collector knows of."""

import gc
from typing import Any


def live_objects(*kinds: type, with_subclasses: bool = False) -> list[Any]:
    """Give the objects of these types. They stay as frozen as they were, so collecting costs what it did."""
    was_frozen = gc.get_freeze_count() > 0
    gc.unfreeze()  # the collector lists no frozen object
    found = [x for x in gc.get_objects() if (issubclass(type(x), kinds) if with_subclasses else type(x) in kinds)]
    if was_frozen:
        gc.freeze()
    return found
