"""How the settings that a checkpoint was trained with differ from a cell's."""

import json
from collections.abc import Iterable
from typing import Any

from attnbench.config.schema import CellConfig
from attnbench.config.subjects import short_name

# The weights' shapes say these, whether they were written out or implied.
_IN_THE_SHAPES = ("model.preset", "model.kv_heads", "model.mlp_width")
_SAME_FUNCTION = ("model.dropout", "model.redraw_interval")
_TRAINING = ("lr", "accumulate", "clip", "seed", "warmup")


class Origin:
    def __init__(self, stored: dict[str, Any], config: CellConfig) -> None:
        before, now = _by_key(stored), _by_key(config.model_dump(mode="json"))
        self._was = {key: value for key, value in before.items() if now.get(key, value) != value}
        self.changed = [key for key in self._was if key not in _IN_THE_SHAPES]
        self.of_the_model = [key for key in self.changed if key.startswith("model.")]
        self.of_the_shapes = [key for key in self._was if key.startswith("model.") or key == "data.seq_len"]
        # What a foreign model's arguments do cannot be known.
        self.of_the_function = [k for k in self.of_the_model if k not in _SAME_FUNCTION and not config.is_foreign]

    def had(self, keys: Iterable[str]) -> str:
        return " ".join(f"{key}={_as_typed(self._was[key])}" for key in keys)


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ": "))


def _by_key(config: dict[str, Any]) -> dict[str, Any]:
    flat = {f"{section}.{key}": value for section in ("model", "data") for key, value in config[section].items()}
    flat |= {f"train.{key}": config["train"][key] for key in _TRAINING}
    flat |= {key: config[key] for key in ("precision", "devices")}
    # A checkpoint may have moved to a machine with other folders.
    return {key: short_name(value) if isinstance(value, str) else value for key, value in flat.items()}
