"""A cell's and a run's config keys, with their types, defaults and meanings."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    JsonValue,
    ModelWrapValidatorHandler,
    SerializerFunctionWrapHandler,
    Tag,
    field_validator,
    model_serializer,
    model_validator,
)

from attnbench.attention.catalog import checked_mix, name_of
from attnbench.config.data import DEFAULT_SEQ_LEN, DataSettings, class_folders
from attnbench.config.workloads import HfSettings, OpSettings, OwnSettings, ScriptSettings, Variable
from attnbench.models.settings import GPT2Settings, PerformerSettings, T5Settings, VideoSettings, WorkloadSettings
from attnbench.settings import (
    BackendName,
    Bytes,
    CompileMode,
    Count,
    DeviceName,
    Listed,
    Lowered,
    NonNegative,
    Positive,
    Precision,
    Role,
    Seconds,
    SettingError,
    Settings,
    Whole,
    keys_given,
    picked,
    roles_in,
    within,
    without,
)


class TrainSettings(Settings):
    lr: Positive = 3e-4
    """AdamW's learning rate."""
    accumulate: Annotated[Count, Role("rows")] = 1
    """Micro-batches in one optimizer step."""
    clip: NonNegative | None = 1.0
    """The largest gradient norm; 0 or null for no clipping. A `LightningModule` is clipped only if this is set."""
    checkpointing: Annotated[bool, Role("rows")] = False
    """Recompute each block in the backward pass."""
    unused_weights: bool | None = None
    """Let DDP look for weights without a gradient in every step. Default: if the first batch leaves any."""
    tf32: Annotated[bool, Role("groups", change="tf32")] = False
    """Let fp32 matmuls on CUDA use TF32. A script's default is its own setting."""
    fused_optimizer: Annotated[bool, Role(only_for="scripts", change="optimizer")] = False
    """For a script: run its Adam or AdamW with torch's fused kernel. Its default is the script's own setting."""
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


# Inductor's options that make it time kernels, beyond what it does by default.
TUNING_OPTIONS = (
    *("max_autotune", "max_autotune_gemm", "max_autotune_pointwise", "coordinate_descent_tuning"),
    *("benchmark_fusion", "benchmark_combo_kernel", "combo_kernels", "triton.multi_kernel"),
)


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
    def autotunes(self) -> bool:
        return self.mode == "max-autotune" or any(map(self.options.get, TUNING_OPTIONS))

    @property
    def cuda_graphs(self) -> bool:
        return bool(self.options.get("triton.cudagraphs", self.mode in ("reduce-overhead", "max-autotune")))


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


BackendChoice = Annotated[
    Annotated[BackendName, Tag("<name>")]
    | Annotated[dict[str, BackendName], AfterValidator(checked_mix), Tag("<mix>")],
    Discriminator(lambda value: "<mix>" if isinstance(value, dict) else "<name>"),
]

BACKEND = "backend"  # the change that every row of a script makes
_FOR_MODELS = Role(only_for="models")
_FOR_SCRIPTS = Role(only_for="scripts", starts=True)
_OF_THE_BACKEND = Role("compared rows", change=BACKEND)


class CellConfig(Settings):
    """One point of a sweep."""

    model: Annotated[ModelSettings | None, _FOR_MODELS] = None
    op: Annotated[OpSettings | None, _FOR_MODELS] = None
    script: Annotated[ScriptSettings | None, _FOR_SCRIPTS] = None
    vars: Annotated[dict[str, Variable], _FOR_SCRIPTS] = Field(default_factory=dict)
    """Values for the `{name}`s in a script's command, to sweep its own arguments. `4k` is 4096."""
    pass_: Annotated[Literal["both", "forward", "backward"], Lowered, _FOR_MODELS] = Field(default="both", alias="pass")
    """`both` is a training step. `forward` runs without gradients; `backward` is for `op` only."""
    data: Annotated[DataSettings, _FOR_MODELS] = DataSettings()
    train: Annotated[TrainSettings, _FOR_MODELS] = TrainSettings()
    precision: Annotated[Precision, Role(only_for="models", change="precision")]
    """Lightning's names. Default: `bf16-mixed` on a GPU that has it, `16-mixed` on older ones, `32-true` on CPU.
    A script keeps its own, and one in fp32 can be given `bf16-mixed`."""
    attention: Annotated[BackendChoice, _OF_THE_BACKEND] = "sdpa"
    """A backend's name, a [mix](backends.md#a-backend-for-each-kind-of-call) or `best`; or `as_is` for your own model
    with nothing swapped. For a script, [the run searches](scripts.md#the-search) unless you name a change."""
    options: Annotated[dict[str, JsonValue], _OF_THE_BACKEND] = Field(default_factory=dict)
    """[The backend's own settings](backends.md#options), such as `deterministic`. `null` leaves one at its default."""
    compile: Annotated[CompileSettings, Role("compared rows", only_for="models", change="compile")] = CompileSettings()
    devices: Annotated[Count, Role("rows", only_for="models")] = 1
    """GPUs of one node, counted from `device`, or processes on CPU."""
    strategy: Annotated[Literal["ddp", "fsdp"], Lowered, Role("rows", only_for="models")] = "ddp"
    """How they share the model, on Lightning's strategies."""
    memory_limit: Annotated[Bytes | None, _FOR_MODELS] = None
    """Makes a large GPU act as a small one, e.g. `24GiB`. On CPU, a cell whose tensors peak above it is `oom`."""
    env: Annotated[dict[str, str], Role("compared rows", starts=True)] = Field(default_factory=dict)
    """Environment variables, set before torch is imported."""

    @property
    def trains(self) -> bool:
        return self.op is None and self.pass_ == "both"

    @property
    def workload(self) -> WorkloadSettings:
        settings = self.op or self.model or self.script
        assert settings
        return settings

    @property
    def attention_name(self) -> str:
        return name_of(self.attention)

    @property
    def backend_names(self) -> list[str]:
        return [self.attention] if isinstance(self.attention, str) else list(dict.fromkeys(self.attention.values()))

    @property
    def is_intercepted(self) -> bool:
        """Whether the model is transformers' or the user's, so that its attention is found by running it."""
        return isinstance(self.model, HfSettings | OwnSettings)

    @property
    def smallest(self) -> Self:
        """This cell, with one row in place of `batch_size: max`."""
        return self.with_rows(1) if self.data.batch_size == "max" else self

    def with_rows(self, rows: int) -> Self:
        return self.model_copy(update={"data": self.data.model_copy(update={"batch_size": rows})})

    @field_validator("options")
    @classmethod
    def _without_nulls(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        return {name: value for name, value in options.items() if value is not None}

    @model_validator(mode="wrap")
    @classmethod
    def _for_a_script(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(values, dict) or not values.get("script"):
            return validate(values)
        roles = roles_in(cls)
        for_models = picked(values, [key for key, role in roles.items() if role.only_for == "models"])
        for name, value in without(for_models, [key for key, role in roles.items() if role.change]).items():
            if name in ("model", "op"):
                raise SettingError(name, "give this or a script, not both")
            key = f"{name}.{next(iter(value))}" if value and isinstance(value, dict) else name
            raise SettingError(key, "a script decides this itself. Sweep its own arguments with `vars`")
        # The field has no default, since a model's depends on the machine. It counts as unset, so it is not stored.
        config = validate({"precision": "32-true"} | values)
        config.model_fields_set.intersection_update(values)
        return config

    @model_serializer(mode="wrap")
    def _with_the_keys_that_apply(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Of a model's keys, a script's row keeps the changes that it sets. The script decides the others."""
        whole, roles = dump(self), roles_in(type(self))
        unused = [key for key, role in roles.items() if role.only_for == ("models" if self.script else "scripts")]
        changes = [key for key, role in roles.items() if role.change and self.script]
        given = [key for key in keys_given(self) if any(within(key, change) for change in changes)]
        kept = picked(whole, given) | without(whole, unused)
        return {name: kept[name] for name in whole if name in kept}

    @model_validator(mode="after")
    def _fill_in(self) -> Self:
        for name in self.vars:
            if not any(f"{{{name}}}" in word for word in (self.script.command if self.script else ())):
                raise SettingError(f"vars.{name}", f"it would have no effect, since no script's command has {{{name}}}")
        if self.script:
            self._check_changes()
            return self
        if "fused_optimizer" in self.train.model_fields_set:
            raise SettingError("train.fused_optimizer", "it is for a script. A model gets fused AdamW, or its own")
        self._check_workload()
        self._check_tiles()
        if self.data.name == "clips":
            return self._with_clips()
        if self.workload.token_grid:
            self._refuse_text_keys("name", "seq_len", "batching")
        elif self.data.seq_len is None:
            return self.model_copy(update={"data": self.data.model_copy(update={"seq_len": DEFAULT_SEQ_LEN})})
        return self

    def _check_changes(self) -> None:
        if self.precision not in ("32-true", "bf16-mixed"):
            raise SettingError("precision", "a script can only be given bf16-mixed, which needs no GradScaler")
        if (keys := self.compile.model_fields_set) and "mode" not in keys:
            raise SettingError(f"compile.{min(keys)}", "for a script, name the mode too, as in compile=inductor")

    def _check_tiles(self) -> None:
        neighborhood = self.workload.neighborhood
        for name in ("q_tile", "kv_tile", "backward_q_tile", "backward_kv_tile"):
            if (shape := self.options.get(name)) is None:
                continue
            if not neighborhood:
                raise SettingError(f"options.{name}", "it needs a neighborhood")
            if isinstance(shape, list) and len(shape) != len(neighborhood.grid):
                raise SettingError(f"options.{name}", f"it needs one number for each of {len(neighborhood.grid)} axes")

    def _refuse_text_keys(self, *keys: str) -> None:
        plain, grid = DataSettings(), "op.grid" if self.op else "model.grid"
        for key in keys:
            if getattr(self.data, key) != getattr(plain, key):
                raise SettingError(f"data.{key}", f"the inputs are no text, and as large as `{grid}`")
        if "tokens_per_batch" in self.data.model_fields_set:
            raise SettingError("data.tokens_per_batch", "a grid takes `batch_size`")

    def _with_clips(self) -> Self:
        if not isinstance(self.model, VideoSettings) or not self.data.path:
            raise SettingError("data.name", "`clips` needs `model: video`, and a folder in `data.path`")
        self._refuse_text_keys("seq_len", "batching")
        classes = max(2, len(class_folders(Path(self.data.path))))
        return self.model_copy(update={"model": self.model.with_classes(classes)})

    def _check_padded_keys(self, op: OpSettings) -> None:
        lengths = self.data.lengths
        if self.data.batching == "packed":
            raise SettingError("op.q_len", "it needs `data.batching: fixed`, or `padded` for padded keys")
        if op.causal[0] or op.window:
            raise SettingError("op.q_len", "with padded keys each query sees them all, so there is no causal or window")
        if lengths and (min(lengths) if isinstance(lengths, tuple) else lengths.min) < 1:
            raise SettingError("data.lengths", "with `op.q_len`, each row needs at least one key")

    def _check_workload(self) -> None:
        if self.model is None and self.op is None:
            raise SettingError("model", "missing; start with `model: gpt2`, a `script`, or `op` for the operator alone")
        if self.model and self.op:
            raise SettingError("op", "give this or `model`, not both")
        if self.model and self.pass_ == "backward":
            raise SettingError("pass", "`backward` alone is for `op`. A model's profile splits its step")
        if not self.trains and (self.devices > 1 or self.strategy == "fsdp"):
            raise SettingError("devices" if self.devices > 1 else "strategy", "several devices need a training step")
        if self.devices > 1 and self.data.batch_size == "max":
            raise SettingError("data.batch_size", "`max` is found on one device. Find it there, and give the number")
        if self.op and self.op.q_len and self.data.batching != "fixed":
            self._check_padded_keys(self.op)
        if self.data.own and not self.is_intercepted:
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
    cache: bool = True
    """Keep compiled code for later runs, and use what earlier ones kept. See [the cache](method.md#the-cache)."""
    trace: bool = False
    """Keep each cell's profile as a Chrome trace, in `traces/`."""


class RunSettings(Settings):
    """The keys that hold for all cells of a run, and so cannot be swept."""

    device: DeviceName = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    plugins: Annotated[tuple[str, ...], Listed] = ()
    """Python files that register backends, relative to the config. They are run as code."""
    measure: MeasureSettings = MeasureSettings()


# These keys say which cells there are. They are gone once a config is expanded.
LAYOUT_KEYS = {
    "sweep": "Keys with a list of values each; the cells are their grid. `add` and `skip` add and drop cells.",
    "baseline": "The swept values that every cell is compared with. Default: the first backend and compile mode.",
    "parts": "Named sweeps that run together. Each has keys of its own, on top of those outside.",
    "part": "The name of the one to run, or a list. Default: all.",
    "extends": "A file or a shipped config that this one starts from.",
    "on_cpu": "Keys that apply only when the run is on CPU.",
}
