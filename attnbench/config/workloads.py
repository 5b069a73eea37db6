"""What a cell can time besides the built-in models: a transformers model, the user's own, a script, the operator."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, model_validator

from attnbench.attention.pattern import Buckets, Neighborhood, Pattern
from attnbench.models.settings import (
    Axes,
    KernelSize,
    PatternKeys,
    WorkloadSettings,
    neighborhood_of,
    not_loaded,
    require_whole_groups,
)
from attnbench.settings import Count, FunctionName, Listed, Lowered, Named, Positive, Rate, Role, SettingError


def short_name(name: str) -> str:
    """Strip the folders from an absolute path, and leave any other name as it is."""
    return Path(name).name if Path(name).is_absolute() else name


class OwnSettings(WorkloadSettings):
    name: FunctionName
    """`FILE.py:FUNCTION`, relative to the config. It returns an `nn.Module` or a `LightningModule`."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """The function's keyword arguments."""

    @property
    def title(self) -> str:
        return short_name(self.name)


HfTask = Literal["causal_lm", "masked_lm", "seq2seq", "image_classification", "image_text_to_text", "speech_seq2seq"]


def _lora(value: Any) -> Any:
    if isinstance(value, bool):
        return {"r": 8} if value else None
    return {"r": value} if isinstance(value, int) else value


OWN_ATTENTION = "attn_implementation"  # in a transformers model's `args`: what `as_is` runs


class HfSettings(WorkloadSettings):
    name: Annotated[Literal["hf"], Lowered]
    id: str
    """A hub name, a folder, or a model type such as `llama`."""
    args: Annotated[dict[str, JsonValue], Role("compared rows", entry=OWN_ATTENTION)] = Field(default_factory=dict)
    """Overrides of its config, such as `num_hidden_layers`."""
    weights: bool = False
    """Load the pretrained weights. Otherwise only the config is read."""
    task: Annotated[HfTask | None, Named] = None
    """The head and its loss. Default: what the model was saved or made for, and for text if it has such a head."""
    lora: Annotated[dict[str, JsonValue] | None, BeforeValidator(_lora)] = None
    """Train LoRA adapters in place of the weights: a rank, or the arguments of peft's `LoraConfig`."""

    @property
    def title(self) -> str:
        return short_name(self.id)


class OpSettings(PatternKeys, WorkloadSettings):
    heads: Count = 12
    """Query heads."""
    kv_heads: Count | None = None
    """Grouped KV heads. Default: as many as `heads`."""
    head_dim: Count = 64
    """Channels of a query and of a key."""
    v_head_dim: Count | None = None
    """Channels of a value. Default: `head_dim`."""
    q_len: Count | None = None
    """Queries a row, where they are another sequence than the `data.seq_len` keys. `data.batching` pads those."""
    causal: Annotated[tuple[bool, ...], Listed] = (False,)
    """With a `grid`, one value for all axes or one for each."""
    window: Count | None = None
    """A query sees the keys that are fewer than this many tokens away."""
    score: Annotated[Literal["softmax", "linear"], Lowered] = "softmax"
    """`linear` gets positive q and k, as from a feature map."""
    bias: Annotated[Literal["none", "t5", "dense"], Lowered] = "none"
    """A trained bias: T5's bucket table, or one number for each head and pair."""
    mask: bool = False
    """A random boolean mask that hides half of the pairs."""
    scale: Positive | None = None
    """Default: 1 / sqrt(`head_dim`)."""
    dropout: Rate = 0.0
    """On the attention weights."""
    grid: Axes | None = None
    """Tokens along 1 to 3 axes, in place of `data.seq_len`."""
    kernel_size: KernelSize = None
    """The neighborhood in that grid, or `full`."""
    dilation: Axes = (1,)
    """The step between a neighborhood's tokens."""
    stride: Axes = (1,)
    """How many queries in a row share one neighborhood."""

    @property
    def neighborhood(self) -> Neighborhood | None:
        return neighborhood_of(self.grid or (), self.kernel_size, self.dilation, self.stride, self.causal)

    @property
    def title(self) -> str:
        return f"operator, {self.heads} heads × {self.head_dim}"

    @property
    def token_grid(self) -> tuple[int, ...] | None:
        return self.grid

    def idle_keys(self) -> dict[str, str]:
        return {} if self.kernel_size else dict.fromkeys(("dilation", "stride"), "it needs a `kernel_size`")

    def pattern(self, load: Callable[[str, str], Any]) -> Pattern:
        biases: dict[str, Any] = {"none": None, "t5": Buckets(), "dense": "dense"}
        return self.pattern_with(
            load,
            causal=self.causal[0] and not self.kernel_size,
            window=self.window,
            neighborhood=self.neighborhood,
            masked=self.mask,
            score=self.score,
            bias=biases[self.bias],
            scale=self.scale,
            dropout=self.dropout,
        )

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_whole_groups(self.heads, self.kv_heads)
        if self.kernel_size and not self.grid:
            raise SettingError("kernel_size", "a neighborhood needs a `grid`")
        if not self.kernel_size and len(self.causal) != 1:
            raise SettingError("causal", "without a `kernel_size` this is one value")
        if self.q_len and (self.grid or self.bias == "t5"):
            raise SettingError("q_len", "a grid and T5's bias need the queries and keys to be one sequence")
        pattern = self.pattern(not_loaded)
        if self.q_len and (pattern.alibi or pattern.sees(0, 0) is not None):
            raise SettingError("q_len", "ALiBi, a prefix and chunks need the queries and keys to be one sequence")
        return self


def _words(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("no shell splits it, so give a list of words, as in [python, train.py, --lr, 3e-4]")
    return value


def _variable(value: Any) -> Any:
    """Whole numbers become numbers, for the charts. All else stays as it was typed."""
    if not isinstance(value, str | int):
        raise ValueError("a variable is one word. To try several values, list them under `sweep`")
    if match := re.fullmatch(r"(0|[1-9][0-9]{0,17})([kK]?)", str(value)):
        return int(match[1]) * (1024 if match[2] else 1)
    return value


Variable = Annotated[int | str, BeforeValidator(_variable)]


class ScriptSettings(WorkloadSettings):
    command: Annotated[tuple[str, ...], Field(min_length=1), BeforeValidator(_words)]
    """The words of the command that starts a training. `{name}` stands for a value under `vars`."""
    may_write: Annotated[tuple[str, ...], Role("nothing", in_labels=False)] = ()
    """Files and folders that the script really writes while it is ranked. All its other changes are thrown away."""
    protect: Annotated[bool, Role("nothing", in_labels=False)] = True
    """Keep the script from changing your files while it is ranked. `false` is for machines that cannot."""
    directory: Annotated[str, Role(in_labels=False)]
    """Where it is started. Default: the config's folder, or the working directory for a command after `--`."""

    def filled(self, variables: Mapping[str, int | str]) -> list[str]:
        return filled(self.command, variables)


def filled(command: Sequence[str], variables: Mapping[str, int | str]) -> list[str]:
    """Put the variables' values into the command's words. Other braces, as in a JSON argument, stay."""
    return [re.sub(r"\{([^{}]+)\}", lambda m: str(variables.get(m[1], m[0])), word) for word in command]
