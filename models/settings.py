"""The sizes and presets of the reference models."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import model_validator

from attnbench.models.fields import Count, Lowered, Rate, SettingError, Settings, did_you_mean


class TransformerSettings(Settings):
    presets: ClassVar[dict[str, dict[str, Any]]]

    name: str
    preset: str
    """Sets the sizes; any other key overrides it."""
    layers: Count
    """Transformer blocks."""
    heads: Count
    """Query heads."""
    width: Count
    """Channels of the residual stream."""
    dropout: Rate = 0.0
    """On the attention weights and the residual branches."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        preset = str(values.get("preset", "small")).strip().lower()
        if preset not in cls.presets:
            raise SettingError("preset", f'unknown preset "{values["preset"]}". {did_you_mean(preset, cls.presets)}')
        return cls.presets[preset] | values | {"preset": preset}

    def _require_whole_heads(self) -> None:
        if self.width % self.heads:
            raise SettingError("heads", f"width {self.width} cannot be split into {self.heads} heads")


class GPT2Settings(TransformerSettings):
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {"layers": 2, "heads": 2, "width": 128, "vocab": 512},
        "small": {"layers": 12, "heads": 12, "width": 768},
        "medium": {"layers": 24, "heads": 16, "width": 1024},
        "large": {"layers": 36, "heads": 20, "width": 1280},
        "xl": {"layers": 48, "heads": 25, "width": 1600},
    }

    name: Annotated[Literal["gpt2"], Lowered] = "gpt2"
    vocab: Count = 50257
    """Token ids."""
    kv_heads: Count | None = None
    """Grouped KV heads. Default: as many as `heads`."""
    window: Count | None = None
    """A token sees this many tokens, itself included. Default: all before it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._require_whole_heads()
        if self.kv_heads and self.heads % self.kv_heads:
            raise SettingError("kv_heads", f"{self.heads} heads cannot be grouped over {self.kv_heads} KV heads")
        return self


# Name: its settings. The model is `build(settings, seq_len)` in the file of that name.
MODELS: dict[str, type[TransformerSettings]] = {"gpt2": GPT2Settings}
