"""Every config key, with its type, default and meaning."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, JsonValue, Tag, model_validator

from attnbench.config.subjects import HfSettings, OpSettings, OwnSettings, split_function
from attnbench.models.fields import (
    Count,
    Listed,
    Lowered,
    NonNegative,
    Positive,
    SettingError,
    Settings,
    Whole,
    did_you_mean,
)
from attnbench.models.settings import GPT2Settings, PerformerSettings, T5Settings, VideoSettings

DEFAULT_SEQ_LEN = 1024

_PRECISIONS = {
    "32-true": ("32", "fp32", "float32"),
    "bf16-mixed": ("bf16", "bfloat16"),
    "16-mixed": ("16", "fp16", "float16", "fp16-mixed"),
}
_BYTES = {"kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_SECONDS = {"ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600}


def _precision(value: Any) -> Any:
    text = str(value).strip().lower().replace("_", "-")
    return next((name for name, aliases in _PRECISIONS.items() if text in aliases), text)


def _compile_mode(value: Any) -> Any:
    text = str(value).strip().lower().replace("_", "-")
    if text in ("off", "false", "no", "none"):
        return "eager"
    return "inductor" if text in ("on", "true", "yes", "default") else text.replace("aot-eager", "aot_eager")


def _with_unit(value: Any, units: dict[str, Any], example: str) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+\.?\d*) ?([a-z]+)", value.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f'cannot read "{value}"; write it like {example}')
    return float(match[1]) * units[match[2]]


def _size(value: Any) -> Any:
    size = _with_unit(value, _BYTES, "24GiB")
    if isinstance(size, int | float) and size < 2**20:
        raise ValueError(f"{value} is less than 1 MiB; give a unit, as in 24GiB")
    return round(size) if isinstance(size, float) else size


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", value := "cuda" if value == "gpu" else value):
        raise ValueError(f'"{value}" is none of auto, cpu, cuda and cuda:N')
    return value


def backend_name(value: str) -> str:
    return value.strip().lower().replace("-", "_")


Precision = Annotated[Literal["32-true", "bf16-mixed", "16-mixed", "bf16-true"], BeforeValidator(_precision)]
CompileMode = Annotated[
    Literal["eager", "inductor", "reduce-overhead", "max-autotune", "aot_eager"], BeforeValidator(_compile_mode)
]
Seconds = Annotated[Positive, BeforeValidator(lambda value: _with_unit(value, _SECONDS, "90s, 10m or 2h"))]
EnvValue = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]


class Distribution(Settings):
    distribution: Annotated[Literal["uniform", "lognormal"], Lowered] = "uniform"
    """How document lengths spread."""
    min: Whole = 1
    """The shortest length."""
    max: Count | None = None
    """The longest length. Default: `seq_len`."""
    median: Count | None = None
    """Of `lognormal`. Default: a quarter of `max`."""
    sigma: Positive | None = None
    """Of `lognormal`'s logarithm. Default: 1."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.distribution != "lognormal" and (self.median or self.sigma):
            raise SettingError("median" if self.median else "sigma", "only `distribution: lognormal` uses this")
        return self


DocumentLengths = Annotated[
    Annotated[tuple[Whole, ...], Listed, Tag("<list>")] | Annotated[Distribution, Tag("<distribution>")],
    Discriminator(lambda value: "<distribution>" if isinstance(value, dict | Distribution) else "<list>"),
]


BatchSize = Annotated[
    Annotated[Count, Tag("<count>")] | Annotated[Literal["max"], Lowered, Tag("<max>")],
    Discriminator(lambda value: "<max>" if str(value).strip().lower() == "max" else "<count>"),
]


def _data_name(name: str) -> str:
    if split_function(name):
        return name
    if (lowered := name.strip().lower()) not in (known := ("synthetic", "text", "clips")):
        raise ValueError(f'unknown data "{name}". {did_you_mean(name, known)} Your own is FILE.py:FUNCTION')
    return lowered


class DataSettings(Settings):
    name: Annotated[str, AfterValidator(_data_name)] = "synthetic"
    """`synthetic` (generated, and can be learnt), `text`, `clips` (video files), or your own `FILE.py:FUNCTION`."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """That function's keyword arguments."""
    batch_size: BatchSize = 8
    """Rows a device and micro-batch. `max` finds the most that fit, for each cell."""
    tokens_per_batch: Count | None = Field(default=None, exclude=True)
    """In place of `batch_size`, for length sweeps: the nearest whole number of rows."""
    seq_len: Count | None = None
    """Tokens a row. Default: 1024."""
    batching: Annotated[Literal["fixed", "padded", "packed"], Lowered] = "fixed"
    """`fixed` rows have no document mask; a `padded` row is one document; a `packed` row holds several."""
    lengths: DocumentLengths | None = None
    """Document lengths: a list, used in turn, or a distribution. Default: the text's own, or else uniform."""
    path: str | None = None
    """A file or folder of text or JSONL, or a flat uint16 `.bin` file. Default: Python's standard library.
    For `clips`, a folder with one sub-folder for each class."""
    tokenizer: str = "bytes"
    """`bytes`, or a transformers tokenizer's name or folder."""
    text_field: str = "text"
    """The key of the text in each JSONL record."""

    @property
    def rows(self) -> int:
        assert self.batch_size != "max", "a job is given the size that was found"
        return self.batch_size

    @property
    def own(self) -> bool:
        return self.name not in ("synthetic", "text", "clips")

    @model_validator(mode="after")
    def _check(self) -> Self:
        seq_len = self.seq_len or DEFAULT_SEQ_LEN
        if self.tokens_per_batch:
            if "batch_size" in self.model_fields_set:
                raise SettingError("tokens_per_batch", "give this or batch_size, not both")
            if self.tokens_per_batch < seq_len:
                raise SettingError("tokens_per_batch", f"less than one row of {seq_len} tokens")
            self.__dict__.update(batch_size=round(self.tokens_per_batch / seq_len), tokens_per_batch=None)
        if isinstance(self.lengths, Distribution):
            if not self.lengths.min <= (self.lengths.max or seq_len) <= seq_len:
                raise SettingError("lengths", f"min ≤ max ≤ seq_len ({seq_len}) does not hold")
        elif self.lengths is not None and not 1 <= max(self.lengths, default=0) <= seq_len:
            raise SettingError("lengths", f"the longest document must have 1 to seq_len ({seq_len}) tokens")
        return self


class TrainSettings(Settings):
    lr: Positive = 3e-4
    """AdamW's learning rate."""
    accumulate: Count = 1
    """Micro-batches in one optimizer step."""
    clip: NonNegative | None = 1.0
    """The largest gradient norm; 0 or null for no clipping."""
    checkpointing: bool = False
    """Recompute each block in the backward pass."""
    tf32: bool = False
    """Let fp32 matmuls on CUDA use TF32."""
    seed: Annotated[Whole, Field(lt=2**32)] = 0
    """For the weights and the data."""
    steps: Count = 1000
    """`fit`: optimizer steps."""
    warmup: Whole | None = None
    """`fit`: steps in which the rate rises to `lr`; a cosine then takes it to a tenth. Default: `steps` / 10."""
    validate_every: Count = 250
    """`fit`: steps between two validations. The last step has one too."""
    validation_batches: Count = 8
    """`fit`: batches of held-out data in each, for each device."""
    checkpoint_every: Count = 1000
    """`fit`: steps between two checkpoints. The last step and an interruption write one too."""
    init: str | None = None
    """`fit`: weights to start from: a checkpoint file, or for `gpt2` and `t5` a hub name or a transformers folder."""
    resume: str | None = None
    """`fit`: a checkpoint file to go on from, with its step, optimizer, data position and random state."""
    export: bool = False
    """`fit`: also save the final weights in transformers' format (`gpt2`, `t5` and `hf`)."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.warmup is not None and self.warmup > self.steps:
            raise SettingError("warmup", f"more than the {self.steps} steps")
        if self.init and self.resume:
            raise SettingError("resume", "give this or `init`, not both")
        return self


FIT_KEYS = ("steps", "warmup", "validate_every", "validation_batches", "checkpoint_every", "init", "resume", "export")


class CompileSettings(Settings):
    mode: CompileMode = "eager"
    """`aot_eager` traces without generating code: a quick test of compatibility."""
    fullgraph: bool = False
    """Make a graph break an error."""
    dynamic: bool | None = None
    """As in `torch.compile`. Default: dynamic once a shape changes."""
    scope: Annotated[Literal["model", "block"], Lowered] = "model"
    """Compile the whole model, or each block by itself."""
    options: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """Inductor's options, on top of the mode's."""

    @property
    def enabled(self) -> bool:
        return self.mode != "eager"

    @property
    def cuda_graphs(self) -> bool:
        return bool(self.options.get("triton.cudagraphs", self.mode in ("reduce-overhead", "max-autotune")))


def class_folders(path: Path) -> list[Path]:
    return sorted(entry for entry in path.glob("[!.]*") if entry.is_dir())


def model_tag(value: Any) -> str:
    name = value.get("name") if isinstance(value, dict) else getattr(value, "name", None)
    return "<own>" if ".py" in str(name) else f"<{str(name).strip().lower()}>"


ModelSettings = Annotated[
    Annotated[GPT2Settings, Tag("<gpt2>")]
    | Annotated[T5Settings, Tag("<t5>")]
    | Annotated[VideoSettings, Tag("<video>")]
    | Annotated[PerformerSettings, Tag("<performer>")]
    | Annotated[HfSettings, Tag("<hf>")]
    | Annotated[OwnSettings, Tag("<own>")],
    Discriminator(model_tag),
]


class CellConfig(Settings):
    """One point of a sweep."""

    model: ModelSettings | None = None
    op: OpSettings | None = None
    pass_: Annotated[Literal["both", "forward", "backward"], Lowered] = Field(default="both", alias="pass")
    """`both` is a training step. `forward` runs without gradients; `backward` is for `op` only."""
    data: DataSettings = DataSettings()
    train: TrainSettings = TrainSettings()
    precision: Precision
    """Lightning's names. Default: `bf16-mixed` on a GPU that has it, `16-mixed` on older ones, `32-true` on CPU."""
    attention: Annotated[str, AfterValidator(backend_name)] = "sdpa"
    """A backend's name."""
    compile: CompileSettings = CompileSettings()
    devices: Count = 1
    """GPUs of one node, counted from `device`, or processes on CPU."""
    strategy: Annotated[Literal["ddp", "fsdp"], Lowered] = "ddp"
    """How they share the model, on Lightning's strategies."""
    memory_limit: Annotated[int, BeforeValidator(_size)] | None = None
    """Makes a large GPU act as a small one, e.g. `24GiB`. On CPU, a cell whose tensors peak above it is `oom`."""
    env: dict[str, EnvValue] = Field(default_factory=dict)
    """Environment variables, set before torch is imported."""

    @property
    def trains(self) -> bool:
        return self.op is None and self.pass_ == "both"

    @property
    def smallest(self) -> Self:
        """With one row in place of `max`."""
        return self.with_rows(1) if self.data.batch_size == "max" else self

    def with_rows(self, rows: int) -> Self:
        return self.model_copy(update={"data": self.data.model_copy(update={"batch_size": rows})})

    @model_validator(mode="after")
    def _fill_in(self) -> Self:
        self._check_subject()
        if self.data.name == "clips":
            self._count_classes()
        if isinstance(self.model, VideoSettings) or (self.op and self.op.grid):
            plain, grid = DataSettings(), "op.grid" if self.op else "model.grid"
            for key in ("seq_len", "batching") if self.data.name == "clips" else ("name", "seq_len", "batching"):
                if getattr(self.data, key) != getattr(plain, key):
                    raise SettingError(f"data.{key}", f"the inputs are no text, and as large as `{grid}`")
            if "tokens_per_batch" in self.data.model_fields_set:
                raise SettingError("data.tokens_per_batch", "a grid takes `batch_size`")
        elif self.data.seq_len is None:
            self.__dict__["data"] = self.data.model_copy(update={"seq_len": DEFAULT_SEQ_LEN})
        return self

    def _count_classes(self) -> None:
        if not isinstance(self.model, VideoSettings) or not self.data.path:
            raise SettingError("data.name", "`clips` needs `model: video`, and a folder in `data.path`")
        if "classes" not in self.model.model_fields_set:
            classes = max(2, len(class_folders(Path(self.data.path))))
            self.__dict__["model"] = self.model.model_copy(update={"classes": classes})

    def _check_subject(self) -> None:
        if self.model is None and self.op is None:
            raise SettingError("model", "missing; start with `model: gpt2`, or with `op` for the operator alone")
        if self.model and self.op:
            raise SettingError("op", "give this or `model`, not both")
        if self.model and self.pass_ == "backward":
            raise SettingError("pass", "`backward` alone is for `op`. A model's profile splits its step")
        if not self.trains and (self.devices > 1 or self.strategy == "fsdp"):
            raise SettingError("devices" if self.devices > 1 else "strategy", "several devices need a training step")
        if self.devices > 1 and self.data.batch_size == "max":
            raise SettingError("data.batch_size", "`max` is found on one device. Find it there, and give the number")
        if self.op and self.op.q_len and self.data.batching != "fixed":
            raise SettingError("op.q_len", "it needs `data.batching: fixed`")
        if self.data.own and not isinstance(self.model, HfSettings | OwnSettings):
            raise SettingError("data.name", "your own batches need your own model, or `hf`")
        if self.data.own and self.data.batching != "fixed":
            raise SettingError("data.batching", "your own batches are taken as they come")


class MeasureSettings(Settings):
    trials: Annotated[Count, Field(le=100)] = 5
    """The most fresh processes that time one cell. 1 is a quick look, without verdicts."""
    seconds: Seconds = 1.0
    """The least time in a trial's window."""
    min_steps: Count = 10
    """The fewest optimizer steps in a trial's window."""
    timeout: Seconds = 600.0
    """For each process."""
    budget: Seconds | None = None
    """For the whole run, e.g. `10m`. No new work starts after it."""
    trace: bool = False
    """Keep each cell's profile as a Chrome trace, in `traces/`."""


class RunSettings(Settings):
    """What holds for all cells, and so cannot be swept."""

    device: Annotated[str, Lowered, AfterValidator(_device)] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    plugins: Annotated[tuple[str, ...], Listed] = ()
    """Python files that register backends, relative to the config. They are run as code."""
    measure: MeasureSettings = MeasureSettings()
