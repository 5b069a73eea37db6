"""The sizes and presets of the built-in models."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from attnbench.attention.pattern import Buckets, Neighborhood, Pattern
from attnbench.settings import (
    Count,
    FunctionName,
    Listed,
    Lowered,
    Named,
    Positive,
    Rate,
    SettingError,
    Settings,
    did_you_mean,
)


class WorkloadSettings(Settings):
    """What the harness asks of the settings under `model` or `op`."""

    @property
    def title(self) -> str:
        raise NotImplementedError

    @property
    def token_grid(self) -> tuple[int, ...] | None:
        """The grid that the tokens lie on. Without one, they are rows of `data.seq_len`."""
        return None

    @property
    def neighborhood(self) -> Neighborhood | None:
        return None

    def idle_keys(self) -> dict[str, str]:
        """The keys that have no effect beside the others' values, each with the reason."""
        return {}


class PatternKeys(Settings):
    """The keys that `op` and `gpt2` share. Each is the field of `Pattern` that has its name."""

    softcap: Positive | None = None
    """Scaled scores s become `softcap` × tanh(s / `softcap`), as in Gemma 2."""
    sinks: bool = False
    """A trained score for each head that takes weight and has no value, as in gpt-oss."""
    alibi: bool = False
    """Scores fall with distance, by the slopes of the ALiBi paper."""
    prefix: Count | None = None
    """All tokens of a document see this many at its start. The rest is causal."""
    chunk: Count | None = None
    """A document is cut into stretches of this many tokens that do not see each other, as in Llama 4."""
    mask_mod: FunctionName | None = None
    """`FILE.py:FUNCTION` of (b, h, q_idx, kv_idx), as FlexAttention takes it. It applies on top of the other masks."""
    score_mod: FunctionName | None = None
    """`FILE.py:FUNCTION` of (score, b, h, q_idx, kv_idx), likewise."""

    def pattern_with(self, load: Callable[[str, str], Any], **others: Any) -> Pattern:
        """`load` gives the function that a key names, from its value and the key."""
        fields = {name: getattr(self, name) for name in PatternKeys.model_fields}
        fields |= {name: load(fields[name], name) for name in ("mask_mod", "score_mod") if fields[name]}
        return Pattern(**fields, **others)


def not_loaded(name: str, key: str) -> Callable[..., Any]:
    """For checking a config, which runs none of the user's code."""
    return lambda *_: None


class TransformerSettings(WorkloadSettings):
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
    """On the residual branches, and on softmax attention's weights."""

    @model_validator(mode="before")
    @classmethod
    def _apply_preset(cls, values: dict[str, Any]) -> dict[str, Any]:
        preset = str(values.get("preset", "small")).strip().lower()
        if preset not in cls.presets:
            raise SettingError("preset", f'unknown preset "{values["preset"]}". {did_you_mean(preset, cls.presets)}')
        return cls.presets[preset] | values | {"preset": preset}

    @property
    def title(self) -> str:
        return f"{self.name}-{self.preset}"

    def _require_whole_heads(self) -> None:
        if self.width % self.heads:
            raise SettingError("heads", f"width {self.width} cannot be split into {self.heads} heads")


class LanguageSettings(TransformerSettings):
    vocab: Count

    @property
    def objective(self) -> Literal["next", "masked"]:
        """Which tokens the model predicts."""
        return "next"


def require_whole_groups(heads: int, kv_heads: int | None) -> None:
    if kv_heads and heads % kv_heads:
        raise SettingError("kv_heads", f"{heads} heads cannot be grouped over {kv_heads} KV heads")


class GPT2Settings(PatternKeys, LanguageSettings):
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
        require_whole_groups(self.heads, self.kv_heads)
        self.pattern_with(not_loaded, causal=True, window=self.window)
        return self


class T5Settings(LanguageSettings):
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {"layers": 2, "heads": 2, "width": 128, "vocab": 512},
        "small": {"layers": 6, "heads": 8, "width": 512},
        "base": {"layers": 12, "heads": 12, "width": 768},
        "large": {"layers": 24, "heads": 16, "width": 1024},
    }

    name: Annotated[Literal["t5"], Lowered] = "t5"
    vocab: Count = 32128
    """Token ids. The last one marks a masked token."""
    head_dim: Count = 64
    """Channels of a head, whatever the width."""
    mlp_width: Count | None = None
    """Default: 4 × `width`."""
    activation: Annotated[Literal["relu", "gated_gelu"], Named] = "relu"
    """`gated_gelu` is that of T5 1.1 and Flan."""
    position: Annotated[Literal["bias", "rope", "none"], Lowered] = "bias"
    """`rope` and `none` are other functions than T5's, which the flash kernels can compute."""
    buckets: Count = 32
    """Rows of the bias table."""
    max_distance: Count = 128
    """From here on, all distances share a bucket."""

    @property
    def objective(self) -> Literal["next", "masked"]:
        return "masked"

    def idle_keys(self) -> dict[str, str]:
        return (
            {} if self.position == "bias" else dict.fromkeys(("buckets", "max_distance"), "it needs `position: bias`")
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.position == "rope" and self.head_dim % 2:
            raise SettingError("head_dim", "rope turns pairs of channels, so this must be even")
        Buckets(self.buckets, self.max_distance)
        return self


Axes = Annotated[tuple[Count, ...], Field(min_length=1, max_length=3), Listed]


def _full_as_none(value: Any) -> Any:
    return None if isinstance(value, str) and value.strip().lower() == "full" else value


KernelSize = Annotated[
    Axes | None, BeforeValidator(_full_as_none), PlainSerializer(lambda axes: "full" if axes is None else axes)
]


def neighborhood_of(grid: tuple[int, ...], kernel: tuple[int, ...] | None, *others: Any) -> Neighborhood | None:
    """`others` are dilation, stride and causality. One value stands for all axes."""
    if kernel is None:
        return None
    per_axis: Any = [x * len(grid) if len(x) == 1 else x for x in (kernel, *others)]
    return Neighborhood(grid, *per_axis)


class VideoSettings(TransformerSettings):
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {"layers": 2, "heads": 2, "width": 128, "grid": (4, 6, 8), "kernel_size": (3, 3, 5)},
        "small": {"layers": 12, "heads": 6, "width": 384, "grid": (8, 14, 14), "kernel_size": (5, 7, 7)},
        "base": {"layers": 12, "heads": 12, "width": 768, "grid": (12, 20, 30), "kernel_size": (7, 7, 11)},
    }

    name: Annotated[Literal["video"], Lowered] = "video"
    grid: Axes
    """Tokens along time, height and width. With fewer axes, the leading ones are one tubelet deep."""
    kernel_size: KernelSize
    """The neighborhood: one number an axis, one for all axes, or `full` for dense attention."""
    dilation: Axes = (1,)
    """The step between a neighborhood's tokens."""
    stride: Axes = (1,)
    """How many queries in a row share one neighborhood."""
    causal: Annotated[tuple[bool, ...], Listed] = (False,)
    """The axes along which a token only looks back."""
    tubelet: tuple[Count, Count, Count] = (2, 8, 8)
    """The frames, rows and columns of pixels in one token."""
    classes: Count = 4
    """Generated clips have four. With `data.name: clips`, the default is the number of sub-folders."""

    @property
    def neighborhood(self) -> Neighborhood | None:
        return neighborhood_of(self.grid, self.kernel_size, self.dilation, self.stride, self.causal)

    @property
    def token_grid(self) -> tuple[int, ...]:
        return self.grid

    def idle_keys(self) -> dict[str, str]:
        return {} if self.kernel_size else dict.fromkeys(("dilation", "stride", "causal"), "`kernel_size` is full")

    def with_classes(self, classes: int) -> Self:
        return self if "classes" in self.model_fields_set else self.model_copy(update={"classes": classes})

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._require_whole_heads()
        _ = self.neighborhood
        return self


def _feature_map(value: Any) -> Any:
    return str(value).strip().lower().removesuffix("+1").removesuffix("+")


class PerformerSettings(LanguageSettings):
    presets: ClassVar[dict[str, dict[str, Any]]] = {
        "tiny": {"layers": 2, "heads": 2, "width": 128, "vocab": 512, "features": 64},
        "small": {"layers": 4, "heads": 16, "width": 1024},
        "base": {"layers": 12, "heads": 12, "width": 768},
    }

    name: Annotated[Literal["performer"], Lowered] = "performer"
    vocab: Count = 50257
    """Token ids. Without `causal`, the last one marks a masked token."""
    feature_map: Annotated[Literal["favor", "elu", "softmax"], BeforeValidator(_feature_map)] = "favor"
    """FAVOR+, ELU + 1, or `softmax` for dense attention."""
    features: Count = 256
    """FAVOR+'s random features a head."""
    redraw_interval: Count = 1000
    """Optimizer steps between two draws of them."""
    causal: bool = True
    """Predict the next token; otherwise look both ways and predict masked ones."""

    @property
    def objective(self) -> Literal["next", "masked"]:
        return "next" if self.causal else "masked"

    def idle_keys(self) -> dict[str, str]:
        if self.feature_map == "favor":
            return {}
        return dict.fromkeys(("features", "redraw_interval"), "it needs `feature_map: favor`")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._require_whole_heads()
        return self


# Name: its settings. The model is `build(settings, seq_len)` in the file of that name.
MODELS: dict[str, type[TransformerSettings]] = {
    "gpt2": GPT2Settings,
    "t5": T5Settings,
    "video": VideoSettings,
    "performer": PerformerSettings,
}
