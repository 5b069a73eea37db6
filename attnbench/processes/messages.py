"""The jobs that the main process gives a child, and the events that it gets back. They need no torch."""

from dataclasses import dataclass, field
from enum import IntEnum, StrEnum, auto
from pathlib import Path

from attnbench.attention.catalog import Option
from attnbench.config.schema import CellConfig, MeasureSettings
from attnbench.processes.launchers import Rank
from attnbench.results.record import (
    Causes,
    Check,
    CodeEvent,
    Compile,
    Copy,
    Environment,
    Fit,
    Footprint,
    Habits,
    InputSize,
    Memory,
    Profile,
    Remark,
    Status,
    Trial,
    WrittenOut,
)

NO_OPTIMIZER = (
    "no optimizer made a step and no weight changed, and that is how attnbench tells where a step ends. "
    "Update the weights in place, or with a torch.optim.Optimizer"
)


@dataclass(frozen=True)
class Workplace:
    device: str
    plugins: tuple[str, ...] = ()
    cache: Path | None = None  # the run's; each cell has a compile cache in it
    backends: tuple[str, ...] = ()  # all that are known there


class Imports(IntEnum):
    """How much the fork server has imported. Each stage takes seconds."""

    TORCH = auto()
    COMPILER = auto()
    LIGHTNING = auto()  # it brings transformers and matplotlib along


class Task(StrEnum):
    """What a child can do, as MODULE:FUNCTION. That takes the job, and returns the answer."""

    PROBE = "verify.backends:probe"
    REPORT_BACKEND = "verify.backends:report_backend"
    DATA = "workloads.set_up:try_data"
    REFUSAL = "workloads.set_up:try_backend"
    WEIGHTS = "fit.weights:try_start"
    SIZE = "timing.sizing:peak_bytes"
    PEAK_FLOPS = "timing.trial:find_peak_flops"
    PREPARE = "verify.prepare:prepare"
    LOAD_BACKEND = "script.check:try_loading"
    PREPARE_SCRIPT = "script.check:prepare"
    TIME_ALONE = "script.check:time_alone"
    TIME_KINDS = "timing.trial:time_a_models_kinds"
    TIME_SCRIPTS_KINDS = "script.check:time_a_scripts_kinds"
    TUNE_AGAIN = "verify.prepare:tune_again"
    TRIAL = "timing.trial:run_trial"
    FIT = "fit.train:train"

    @property
    def is_for_a_model(self) -> bool:
        """A script's ranking has no such task."""
        return not self.startswith(("verify.backends:", "script."))

    @property
    def trains(self) -> bool:
        return self in (Task.SIZE, Task.TRIAL, Task.FIT)


@dataclass(frozen=True)
class Job:
    task: Task
    workplace: Workplace


@dataclass(frozen=True)
class BackendsJob(Job):
    names: tuple[str, ...] = ()  # the backends that it is about
    check: bool = False


@dataclass(frozen=True)
class CellJob(Job):
    id: str
    config: CellConfig
    recording: Path | None = field(default=None, kw_only=True)  # the folder of what a script's first start recorded


@dataclass(frozen=True)
class CandidateJob(CellJob):
    candidate: str  # a backend that `best` might choose
    in_company: bool
    fastest: Path  # a file of the candidates', with each kind's least time that has passed the check


@dataclass(frozen=True)
class TrainingJob(CellJob):
    """Its task also gets the connection, since it sends events as it goes."""

    rank: Rank | None  # None until a cell with several devices is given its processes


@dataclass(frozen=True)
class FitJob(TrainingJob):
    """Answered with a Fit now and then, and at last with Fitted. Any message to it means: checkpoint and stop."""

    folder: Path


@dataclass(frozen=True)
class TrialJob(TrainingJob):
    """One cell's turn in a round. `runner/schedule.py` says which events answer it."""

    measure: MeasureSettings
    round: int
    profile: bool
    trace: Path | None


@dataclass(frozen=True)
class ScriptOrders:
    """What one start of a script is to do. Without turns, it records its calls."""

    config: CellConfig  # of one of its cells
    turns: list[TrialJob] = field(default_factory=list)
    ahead: list[str] | None = None  # in a wave, it first compiles its turns, in the order of these ids
    is_short: bool = False  # the training has no steps to spare for a profile
    some_row_compiles: bool = False  # in this start or another
    compares_in_company: bool = False  # it rests before and after it compares its rows with `as_is`
    compared: list[str] = field(default_factory=list)  # the ids of the rows that have passed that, in an earlier start
    changing_sizes: list[InputSize] = field(default_factory=list)


@dataclass(frozen=True)
class Probed:
    environment: Environment
    precision: str
    backends: list[str]
    options: dict[str, dict[str, Option]]  # those of each backend
    gpus: list[str]  # the UUIDs, from the chosen one on


@dataclass(frozen=True)
class BackendReport:
    summary: str
    features: list[str]
    status: Status
    detail: str


@dataclass(frozen=True)
class Prepared:
    check: Check
    compile: Compile | None
    copies: list[Copy]
    remarks: list[Remark]
    notes: list[str]
    batch: str | None
    footprint: Footprint | None  # an estimate
    tuned: bool  # whether it chose among kernels by timing them
    rivals: dict[str, list[str]]
    causes: Causes
    generated_code: bool = False  # Inductor's cache lacked one of its graphs
    not_swapped: list[CodeEvent] = field(default_factory=list)
    left_out: str | None = None
    call_to_write: str | None = None


@dataclass(frozen=True)
class Recorded:
    torch: str
    gpus: list[str]  # the UUID of each rank's, or none on CPU
    distributed: bool  # even with one rank
    gpu_bytes: int  # the most that it has held, with CUDA's context
    tuned_compile: bool  # with autotuning or CUDA graphs
    step_ms: float  # of the steps that were not recorded
    habits: Habits
    bf16_is_quicker: bool
    written_out: list[WrittenOut]
    why_no_call: str | None  # that a backend could get
    shapes_change: bool
    only_new_shapes: bool  # in the steps of `step_ms`
    calls_change: bool  # some of them make far more attention calls than others, as when they sample
    training_began: float  # its first pass or checkpoint with an optimizer, or backward pass, in seconds since 1970
    timed: tuple[float, float] = (0.0, 0.0)  # from when to when `step_ms` was taken, on the same clock

    @property
    def is_uneven(self) -> bool:
        return self.shapes_change or self.calls_change


@dataclass(frozen=True)
class ChangingSizes:
    """Any rank of a script's first start may say this, before or after `Recorded`."""

    sizes: set[InputSize]


@dataclass(frozen=True)
class AttentionAlone:
    """One step's attention calls, without the script."""

    ms: float
    launch_ms: float  # the host's, on a GPU
    kernels: frozenset[str]  # the fused ones
    slow_paths: tuple[str, ...] = ()


@dataclass(frozen=True)
class Built:
    """It sleeps until it is released, which is when memory has room for its first steps."""


@dataclass(frozen=True)
class Began:
    """From here on, a script computes with this cell's changes."""

    id: str


@dataclass(frozen=True)
class AtGate:
    """It has made its first steps, and sleeps until it is released, which is when the device is its alone."""

    footprint: Footprint


@dataclass(frozen=True)
class Resting:
    """Its windows are over, and it sleeps until it is released."""


@dataclass(frozen=True)
class Timed:
    """A turn's window, once its backend has passed the check again."""

    trial: Trial
    compile: Compile | None = None  # of a script, which compiles in its turn
    against_as_is: float | None = None  # a script's row's largest error, as a share of its tolerance
    notes: list[str] = field(default_factory=list)
    began_alike: bool = True  # the steps from `trial.began` on were like those that count, so their power holds


@dataclass(frozen=True)
class Ended:
    """A Python of a script has come to its end by itself."""

    steps: int
    backward_passes: int


@dataclass(frozen=True)
class Profiled:
    kernels: list[str]
    family: str | None
    profile: Profile
    cuda_graphs: bool
    memory: Memory | None = None  # on CPU, where only the profiler sees it
    note: str | None = None  # why a part of the profile is missing


@dataclass(frozen=True)
class Fitted:
    fit: Fit
    trial: Trial
    notes: list[str]


@dataclass(frozen=True)
class Failed:
    """Code reads its fields. Only people read `reason`."""

    status: Status
    cause: str
    where: str | None = None  # the user's file and line
    backend: str | None = None  # the one that refused a call
    advice: str | None = None
    rank: int | None = None
    log: str | None = None  # the name of its log, if that is not the cell's own
    in_attention: bool = False  # it arose in an attention call, and so not in the rest of a script
    is_the_rows_own: bool = False  # a comparison with `as_is` has shown it, so no other row of the start is to blame
    in_doubt: bool = False  # a neighbour may have caused it, as when the system runs out of memory and kills it
    lost_another_rank: bool = False  # so it is only the echo of that one's failure
    unreachable: bool = False  # no backend can get this model's attention, so it can only run as it is
    ruined_weights: bool = False  # they are no longer finite
    bad_input: "BadInput | None" = None

    @property
    def may_be_anothers_fault(self) -> bool:
        return self.in_doubt or self.status == "oom"

    @property
    def reason(self) -> str:
        text = f"{self.backend} cannot run this: {self.cause}" if self.backend else self.cause
        if self.where:
            text = f"{text} (at {self.where})" if self.status == "crashed" else f"at {self.where}, {text}"
        text = (
            ("" if self.rank is None else f"on rank {self.rank}, ") + text + (f". {self.advice}" if self.advice else "")
        )
        # An error can hold a file's name that is not UTF-8, which no JSON can store.
        return text.encode(errors="backslashreplace").decode()


@dataclass(frozen=True)
class BadInput:
    message: str
    key: str | None
