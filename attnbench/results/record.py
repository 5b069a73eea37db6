"""The contents of results.json."""

import shlex
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator

from attnbench.config.schema import CellConfig, MeasureSettings
from attnbench.settings import CompileMode

SCHEMA_VERSION = 3

Status = Literal[
    "ok", "missing", "broken", "unsupported", "wrong", "compile_failed", "oom", "timeout", "crashed", "pending"
]
Verdict = Literal["baseline", "faster", "slower", "tied", "undecided"]
NOT_INSTALLED = "not installed"  # one of the reasons in `Results.left_out`
FindingKind = Literal[
    "host_sync",
    "graph_break",
    "recompile",
    "fallback",
    "same_kernel",
    "layout_copy",
    "padding_waste",
    "launch_bound",
    "input_bound",
    "attention_share",
    "stall",
    "noisy",
    "fragile",
    "not_swapped",
    "document_leak",
    "left_out",
    "planning",
    "mask_cost",
    "slow_path",
    "gap",
    "unsettled",
    "busy_host",
    "swapped_axes",
    "shape_cost",
    "other_work",
    "suspect_call",
    "ruined_weights",
    "host_work",
    "python_loop",
    "anomaly_detection",
    "ignored_labels",
    "graphs_per_shape",
]
# unpadded: padding was taken out for the whole model. in fp32: attention casts its inputs up.
# mask as pattern: the model's mask tensor was recognised, and the backend got what it says.
Remark = Literal["unpadded", "in fp32", "mask as pattern"]
Phase = Literal["data", "forward", "backward", "optimizer"]
RunKind = Literal["run", "fit"]
# How verdicts are drawn: `SharedRounds`, or the unpaired test of schema 1.
Method = Literal["rounds", "welch"]
Unit = Literal["tokens", "steps"]  # a speed is so many of these a second
Interval = tuple[float, float]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Device(Record):
    type: Literal["cpu", "cuda"]
    name: str
    index: int = 0
    uuid: str | None = None
    memory_bytes: int
    capability: tuple[int, int] | None = None
    power_limit_w: float | None = None
    threads: int | None = None  # on CPU
    exclusive: bool = False  # its compute mode allows one process at a time


class Environment(Record):
    versions: dict[str, str]
    device: Device
    driver: str | None = None
    git_commit: str | None = None  # of the working directory
    platform: str
    sources: dict[str, str] = {}  # digests of attnbench itself, the plugins and the data


class Memory(Record):
    peak_bytes: int
    reserved_bytes: int | None = None
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int

    @property
    def activations_bytes(self) -> int:
        return max(0, self.peak_bytes - self.weights_bytes - self.gradients_bytes - self.optimizer_bytes)


class CodeEvent(Record):
    where: str  # file:line
    reason: str
    count: int = 1

    @property
    def file(self) -> str:
        return self.where.partition(":")[0]


class Power(Record):
    """The cards during a window."""

    watts: float | None  # all of the cell's together
    sm_mhz: float | None
    limited_by: list[str]  # what held the clock down


class Trial(Record):
    """The raw samples of one process."""

    round: int
    seconds: PositiveFloat  # of the window
    step_ms: list[float] = Field(min_length=1)
    tokens: int | None  # real ones; None where a script's are not known
    slots: int | None  # with padding
    needed_share: float | None = None  # of a script's slots, if each batch were padded to its longest row
    flops: float | None
    ranks: int = 1  # tokens, slots and flops are their sums
    data_seconds: float = 0.0  # in the loader
    warmup_steps: int
    steady: bool  # False if the warm-up reached its cap
    loss: float | None = None
    memory: Memory | None = None
    compile_seconds: float = 0.0  # with a warm cache
    compiles_in_window: int = 0
    under_cuda_graphs: bool = False
    noise: str | None = None
    began: float | None = None  # the window, in seconds since 1970
    planning_seconds: float = 0.0  # the host's, for attention's plans
    waiting_seconds: float = 0.0  # the training thread's, for a free core
    recompile_limit: CodeEvent | None = None  # a function that Dynamo stopped compiling
    power: Power | None = None
    left_out_ms: list[float] = []  # a script's steps that also did other things, and count in no figure
    left_out_share: float | None = None  # that such other work would have of this row's whole training
    left_out_every: float | None = None  # steps from one evaluation, sampling or save to the next
    cycle: float | None = None  # its steps are whole cycles of so many, one of which also samples or the like
    shape_cost_ms: float | None = None  # what it paid once for each new shape, which counts in no figure
    shapes: int | None = None  # an estimate for the whole training
    had_other_work: bool = False  # its batches were of another size than the other rows', so it gets no verdict
    suspect_calls: list[str] = []  # slips that its start of a script showed, as in a later evaluation

    @property
    def it_per_s(self) -> float:
        return len(self.step_ms) / self.seconds

    @property
    def tokens_per_s(self) -> float | None:
        return None if self.tokens is None else self.tokens / self.seconds

    def speed(self, unit: Unit) -> float:
        return _speed(self, unit)


class Check(Record):
    """The largest errors, as shares of their tolerances."""

    operator: float | None  # None for `as_is`, which has no operator of ours
    model: float | None
    against_as_is: float | None = None  # of a script's row: its loss, gradients and updates
    fragile: list[str] = []  # the hostile inputs on which the backend fails
    document_leak: str | None = None
    suspect_calls: list[str] = []  # slips in the user's own calls, each with its line
    different_function: str | None = None  # why an `as_is` row does not compute what the backends do


class Copy(Record):
    """The copies of q, k or v that one line makes in a forward pass."""

    where: str
    count: int
    bytes: int


class Compile(Record):
    seconds: float  # with a cold cache
    cached: bool = False  # this run took the code, and those seconds, from an earlier one
    warm_seconds: float | None = None
    graph_breaks: int
    recompiles: int
    fullgraph: bool
    breaks: list[CodeEvent] = []
    failed_guards: list[CodeEvent] = []  # one for each recompile
    back_to_eager: str | None = None
    cuda_graphs: bool | None = None  # whether any was replayed; None if none was asked for
    cuda_graphs_skipped: str | None = None
    break_even_steps: float | None = None  # against the same cell in eager mode, if that is slower


class PythonLoop(Record):
    where: str  # its heaviest line
    share: float  # of the step, without its backward pass
    runs: int  # of that line, in a step


class IgnoredLabels(Record):
    """A step's largest cross-entropy."""

    where: str
    labels: int
    share: float  # of the labels
    parts: list[str]  # that compute its logits and the loss, by their names in `module_shares`


class Loader(Record):
    """A script's DataLoader."""

    workers: int
    batches: int | None = None  # in an epoch
    batches_a_step: int = 1
    restart_ms: float | None = None  # the wait for an epoch's first batch, if each epoch starts new workers


class Profile(Record):
    """One step, apart from the timing. Times are those of the GPU's kernels, or the clock's on CPU."""

    phases_ms: dict[Phase, float]
    launch_ms: float | None = None  # the host's
    launches: int | None = None
    attention_forward_ms: float | None = None
    attention_backward_ms: float | None = None
    attention_by_kind_ms: dict[str, float] = {}  # both passes, by the calls' features
    not_swapped_ms: float | None = None  # of attention that is written out, as the plain formula takes it
    attention_share: float | None = None  # of the timed step, with the attention that is not swapped
    host_syncs: list[CodeEvent] = []
    fallback: str | None = None
    fallback_hint: str | None = None  # what the backend suggests in that case
    fell_back_to_math: bool = False  # what ran in place of its own kernels was SDPA's math kernel
    kernel_families: list[str] = []  # of the fused attention kernels that ran
    module_shares: dict[str, float] = {}  # of the two passes, the heaviest first
    line_shares: dict[str, float] = {}  # of the step, for the user's lines outside the model and the loader
    loaders_line: str | None = None  # the user's line that has most of the loader's time
    loader: Loader | None = None
    python_loop: PythonLoop | None = None  # inside the model
    ignored_labels: IgnoredLabels | None = None
    anomaly_share: float | None = None  # of the step, where autograd's anomaly detection is on
    generated_kernels: bool = False  # by a compiler, so their names do not identify them

    @property
    def total_ms(self) -> float:
        return sum(self.phases_ms.values())

    @property
    def attention_ms(self) -> float | None:
        forward, backward = self.attention_forward_ms, self.attention_backward_ms
        return None if forward is None or backward is None else forward + backward


class Peak(Record):
    """What MFU is a share of."""

    flops_per_s: float
    measured: bool  # on a large matmul, for want of a data sheet


class StepTimes(Record):
    p50: float
    p90: float
    p99: float


class Metrics(Record):
    it_per_s: float
    it_per_s_ci: Interval | None
    tokens_per_s: float | None  # None where the cell's unit is steps
    step_ms: float  # the mean
    step_ms_percentiles: StepTimes
    peak_memory_bytes: int | None
    reserved_memory_bytes: int | None
    memory_split_bytes: dict[str, int] | None
    tflops: float | None
    mfu: float | None
    scaling_efficiency: float | None = None  # against as many times the same cell on one device
    watts: float | None = None
    joules_per_token: float | None = None
    sm_mhz: float | None = None
    limited_by: list[str] = []

    def speed(self, unit: Unit) -> float:
        return _speed(self, unit)


def _speed(rates: Trial | Metrics, unit: Unit) -> float:
    speed = rates.tokens_per_s if unit == "tokens" else rates.it_per_s
    if not speed:
        raise ValueError("a speed in tokens is asked of a cell whose tokens are not known")
    return speed


class Comparison(Record):
    ratio: float  # of the speeds, in the two cells' `common_unit`; above 1 is faster
    ci: Interval | None
    verdict: Verdict | None  # None after a single trial
    cell: str
    stand_in: bool = False  # the cell that the config names is not ok
    different_function: bool = False
    attention_ratio: float | None = None  # the same for attention alone, from the two profiles


class StoredStanding(Record):
    """One group's ranking, by the cells' ids."""

    best: str
    recommended: str  # for a script, among the rows that keep its precision
    in_lower_precision: str | None = None  # a row that is faster still
    others: dict[str, Verdict | None]  # against the leaders, the fastest first


class Causes(Record):
    """What a cell's calls say about its speed, before any is timed."""

    slow_paths: list[str] = []
    unfused_because: list[str] = []  # what about the tensors would make SDPA run its math kernel
    visible_share: float | None = None  # of the pairs, where the backend computes all and a dense mask hides the rest
    fused: list[str] = []  # other backends with fused kernels that can take the calls here
    without_mask: list[str] = []  # those of them that skip what the mask hides
    swapped_axes: tuple[int, int] | None = None  # the heads and tokens of a call that seems to mix them up
    linear: bool = False
    own_cu_seqlens: bool = False  # the model itself calls a varlen kernel


class Finding(Record):
    kind: FindingKind
    message: str
    cost: float | None = None  # the share of the time that its remedy could save, where that is known


class Footprint(Record):
    """What a trial takes from the device, to know how many can start together."""

    working_bytes: int
    waiting_bytes: int


class Point(Record):
    step: int
    seconds: float  # in training steps so far
    loss: float


class Fit(Record):
    steps: int
    curve: list[Point]  # each is the mean since the one before
    validation: list[Point]

    @property
    def latest_loss(self) -> float:
        """Over the last twentieth of the curve."""
        return fmean(point.loss for point in self.curve[-max(1, len(self.curve) // 20) :])


class InputSize(NamedTuple):
    """One size of a tensor that a script gives its model."""

    root: int  # among the outermost modules, in the order of their first calls
    tensor: int  # among those in the call's arguments
    dim: int


class Habits(Record):
    """What a script does by itself, of all that a row could change."""

    device: str
    compile: CompileMode
    compiles_its_model: bool  # and not only its attention, as with flex_attention
    precision: str  # by Lightning's names
    tf32: bool
    fused_optimizer: bool | None  # None if it has none that could be fused
    why_no_model: str | None  # that could be compiled, or put under autocast
    has_pointwise_convolutions: bool = False  # with a good part of its weights
    changing_sizes: list[InputSize] = []
    parts: list[str] = []  # the modules that it calls, unless that is one whole model


class WrittenOut(Record):
    """Attention that a script writes out, and that the backends get as one call."""

    where: str  # of its first product
    last_line: int | None = None  # of its second product, if that is in the same function
    call: str  # that could replace those lines

    @property
    def lines(self) -> list[str]:
        file, _, first = self.where.rpartition(":")
        return [f"{file}:{line}" for line in range(int(first), (self.last_line or int(first)) + 1)]


class Cell(Record):
    id: str
    group: str
    baseline: str
    config: CellConfig
    part: str | None = None  # of the config
    by_default: bool = False  # nobody named its backend
    search_is_due: bool = False  # from this `as_is` row, and not yet at its end
    builds_on: str | None = None  # the row that the search added a change to, to get this one
    given_up: bool = False  # by the search, after a first trial in which it gained nothing
    habits: Habits | None = None  # of its script
    lowers_precision: bool = False  # below that script's own
    status: Status = "pending"
    reason: str | None = "not measured yet. Run again with the same --out"
    batch_size: int | None = None  # what `max` came to
    mix: dict[str, str] | None = None  # what `best` came to
    check: Check | None = None
    remarks: list[Remark] = []
    notes: list[str] = []
    batch: str | None = None  # in words, where the data keys do not say it
    footprint: Footprint | None = None
    trials: list[Trial] = []
    unit: Unit = "tokens"  # that its whole group is ranked in; `summarise` chooses it
    levelled_speeds: list[float] = []  # in merged shards: each trial's speed, at the pace of the baseline's row
    metrics: Metrics | None = None
    vs_baseline: Comparison | None = None
    compile: Compile | None = None
    kernels: list[str] = []
    kernel_family: str | None = None
    profile: Profile | None = None
    copies: list[Copy] = []
    not_swapped: list[CodeEvent] = []  # attention that no backend gets
    written_out: list[WrittenOut] = []
    left_out: str | None = None  # a part of the model that is not measured
    rivals: dict[str, list[str]] = {}  # backends that often win and could run this here, with their kernel families
    call_to_write: str | None = None  # for a script: this backend's call, in its library's terms
    causes: Causes | None = None
    ruined_weights: str | None = None  # how many were no longer finite after one of its turns
    findings: list[Finding] = []
    fit: Fit | None = None

    @property
    def is_fragile(self) -> bool:
        return bool(self.check and self.check.fragile)

    @property
    def different_function(self) -> str | None:
        return self.check.different_function if self.check else None

    @property
    def is_compiled(self) -> bool:
        return self.config.compile.enabled or self.compile is not None

    @property
    def sized_config(self) -> CellConfig:
        """The config with what `max` and `best` came to."""
        config = self.config.with_rows(self.batch_size) if self.batch_size else self.config
        return config.model_copy(update={"attention": self.mix}) if self.mix else config

    def add_notes(self, notes: Iterable[str]) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *notes]))


def compute_different_functions(ours: Cell, theirs: Cell) -> bool:
    return ours.group != theirs.group or ours.different_function != theirs.different_function


def common_unit(cells: Iterable[Cell]) -> Unit:
    """The unit in which cells of different groups or runs are compared."""
    return "tokens" if all(cell.unit == "tokens" for cell in cells) else "steps"


class FirstAnswer(Record):
    """What a script's first start showed, before any row was timed."""

    step_ms: float
    attention_ms: float | None
    uncompiled: bool  # although the script compiles
    held_up: bool = False  # by the watch on its files, which only the first start has. Then `step_ms` is too long
    new_shapes: bool = False  # each of those steps had one, and may have paid for it. That too makes `step_ms` a bound
    written_out: bool = False  # then attention's time is that of the plain formula, and not of the script's own lines


class Shard(Record):
    index: int  # from 1
    count: int
    merged: list[int] = []  # in a report of several


class Invocation(Record):
    """The arguments of the command that made a run."""

    config: str | None
    overrides: list[str] = []
    script: list[str] = []  # the words after `--`

    def command(self, kind: RunKind, shard: Shard | None = None, out: Path | None = None) -> str:
        words = ["attnbench", kind, *([self.config] if self.config else []), *self.overrides]
        words += ["--shard", f"{shard.index}/{shard.count}"] if shard else []
        words += ["--out", str(out)] if out else []
        return shlex.join([*words, "--", *self.script] if self.script else words)


class Results(Record):
    schema_version: int = SCHEMA_VERSION
    kind: RunKind = "run"
    name: str
    command: str
    invocation: Invocation | None = None  # None where the config was a dict
    started: str
    environment: Environment
    config: dict[str, Any]
    measure: MeasureSettings
    scaled_down: bool = False
    shard: Shard | None = None
    peaks: dict[str, Peak] = {}  # by `peak_key`
    folder: str | None = None  # of a script's run, as it was named, for the command that trains with the winner
    protection: Literal["view", "guard", "none"] | None = None  # of the user's files, while a script was ranked
    files_made: list[str] = []  # by a script, and left behind, in a ranking that had no `protection` yet
    switched_off: list[str] = []  # the trackers and uploads that a script used, and that were held back
    first_answers: dict[str, FirstAnswer] = {}  # by the id of the script's `as_is` row
    repeated_work: dict[str, float] = {}  # files that every start of a script made anew, each with its seconds
    left_out: dict[str, str] = {}  # backends that a script would have got by default, each with why it has no row
    to_install: dict[str, str] = {}  # backends of `left_out` that are missing, each with what to do
    cannot_apply: list[str] = []  # those that cannot take the script's calls
    done_already: dict[str, str] = {}  # the ids of named rows whose changes the script makes itself, and those changes
    method: Method = "welch"
    standings: dict[str, StoredStanding] | None = None  # by group
    timeline: dict[str, float] = {}  # the seconds of each stage
    cells: list[Cell]

    @model_validator(mode="after")
    def _ranks_its_own_cells(self) -> Self:
        ranked = {own for standing in (self.standings or {}).values() for own in (standing.best, *standing.others)}
        if strangers := ranked - {cell.id for cell in self.cells}:
            raise ValueError(f"its standings name {strangers.pop()}, which is none of its cells")
        return self


def peak_key(config: CellConfig) -> str:
    return "tf32" if config.train.tf32 else {"32-true": "fp32", "16-mixed": "fp16"}.get(config.precision, "bf16")
